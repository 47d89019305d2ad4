"""Tiny random models in the hub's formats, for those whose real weights the tests do not load."""

import json
import string

import torch
import transformers as hf
from safetensors.torch import save_file

SIZE = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}
LETTERS = string.ascii_lowercase
SQUARE = {"height": 32, "width": 32}


def clip_tokenizer():
    pieces = ["!", *LETTERS, *(f"{c}</w>" for c in LETTERS), "<|startoftext|>", "<|endoftext|>"]
    return hf.CLIPTokenizer(vocab={p: n for n, p in enumerate(pieces)}, merges=[], pad_token="!")


def bert_tokenizer():
    """With BERT's own ids for the tokens that Grounding DINO looks for."""
    pieces = [f"[unused{n}]" for n in range(1030)] + [*LETTERS, *(f"##{c}" for c in LETTERS)]
    special = {0: "[PAD]", 100: "[UNK]", 101: "[CLS]", 102: "[SEP]", 103: "[MASK]"}
    for place, piece in (special | {1012: ".", 1029: "?"}).items():
        pieces[place] = piece
    return hf.BertTokenizer(vocab={piece: n for n, piece in enumerate(pieces)})


def save(folder, model, *others):
    for weight in model.parameters():
        if weight.ndim > 1:
            torch.nn.init.normal_(weight, std=0.15)
    for part in (model, *others):
        part.save_pretrained(folder)
    return str(folder)


def dual_encoder(family, folder):
    torch.manual_seed(0)
    tokenizer = clip_tokenizer() if family == "clip" else bert_tokenizer()
    text = SIZE | {"vocab_size": len(tokenizer), "max_position_embeddings": 64}
    vision = SIZE | {"image_size": 32, "patch_size": 8}
    if family == "clip":
        text |= {"bos_token_id": len(tokenizer) - 2, "eos_token_id": len(tokenizer) - 1}
        model = hf.CLIPModel(hf.CLIPConfig(text_config=text, vision_config=vision))
        processor = hf.CLIPImageProcessor(size={"shortest_edge": 32}, crop_size=SQUARE)
    elif family == "siglip":
        model = hf.SiglipModel(hf.SiglipConfig(text_config=text, vision_config=vision))
        processor = hf.SiglipImageProcessor(size=SQUARE)
    elif family == "blip":
        model = hf.BlipForImageTextRetrieval(hf.BlipConfig(text_config=text, vision_config=vision))
        processor = hf.BlipImageProcessor(size=SQUARE)
    else:
        former = text | {"use_qformer_text_input": True}
        config = hf.Blip2Config(vision_config=vision, qformer_config=former, num_query_tokens=4)
        model = hf.Blip2ForImageTextRetrieval(config)
        processor = hf.BlipImageProcessor(size=SQUARE)
    return save(folder, model, tokenizer, processor)


def open_clip_resnet(folder):
    import open_clip

    vision = {"image_size": 32, "layers": [1, 1, 1, 1], "width": 8, "patch_size": None}
    text = {"context_length": 24, "width": 16, "heads": 2, "layers": 1}
    config = {"embed_dim": 16, "vision_cfg": vision, "text_cfg": text}
    folder.mkdir(exist_ok=True)
    (folder / "open_clip_config.json").write_text(json.dumps({"model_cfg": config}))
    save_file(open_clip.CLIP(**config).state_dict(), folder / "open_clip_model.safetensors")
    return str(folder)


def grounding_dino(folder):
    torch.manual_seed(0)
    tokenizer = bert_tokenizer()
    backbone = hf.SwinConfig(
        embed_dim=8, depths=[1] * 4, num_heads=[1] * 4, window_size=2, out_indices=[2, 3, 4]
    )
    config = hf.GroundingDinoConfig(
        backbone_config=backbone,
        text_config=SIZE | {"model_type": "bert", "vocab_size": len(tokenizer)},
        d_model=32,
        num_queries=10,
        max_text_len=32,
        **{f"{half}_layers": 2 for half in ("encoder", "decoder")},
        **{f"{half}_ffn_dim": 32 for half in ("encoder", "decoder")},
    )
    images = hf.GroundingDinoImageProcessor(size={"shortest_edge": 128, "longest_edge": 256})
    processor = hf.GroundingDinoProcessor(images, tokenizer)
    return save(folder, hf.GroundingDinoForObjectDetection(config), processor)


def chat_model(folder, reply):
    """A real language model that has learned one thing: to give `reply`, as one token."""
    from tokenizers import Tokenizer, models, pre_tokenizers

    words = Tokenizer(models.WordLevel({"word": 0, "end": 1, reply: 2}, "word"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = hf.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="end", pad_token="end")
    tokenizer.chat_template = "{% for message in messages %}word {% endfor %}"
    model = hf.LlamaForCausalLM(
        hf.LlamaConfig(**SIZE, vocab_size=3, eos_token_id=1, bos_token_id=0)
    )
    with torch.no_grad():
        for weight in model.model.layers.parameters():
            weight.zero_()
        model.model.embed_tokens.weight.copy_(torch.eye(3, 32))
        model.lm_head.weight.copy_(torch.eye(3, 32)[[1, 2, 0]])  # word -> reply -> end
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def dino(folder):
    torch.manual_seed(0)
    model = hf.Dinov2Model(hf.Dinov2Config(**SIZE, image_size=40, patch_size=8))
    for name, weight in model.named_parameters():
        if weight.ndim == 1:
            torch.nn.init.normal_(weight, float("bias" not in name), 0.2)
    return save(folder, model)
