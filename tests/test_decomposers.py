import json
import logging
import sys
import time
import traceback
from pathlib import Path

import pytest
import tiny_models
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file
from servers import free_port, running, serving

from cite.errors import CiteError
from cite.matching.chat import Endpoint, LocalModel
from cite.matching.parts import Entity, Parts, Relation, from_triplets
from cite.matching.prompting import Prompted
from cite.matching.tagger import Tagger
from cite.pipeline.cache import Cache
from cite.words import normalise

TAGGER = Tagger()
KEY = "sk-a-made-up-key"
# Valid for both stages.
REPLY = {
    "objects": [{"name": "dog", "attributes": ["gray"]}, {"name": "sand"}],
    "relations": [{"subject": "Dog", "relation": "plays in", "object": "sand"}],
    "phrases": ["gray dog", "sand"],
}
PARTS = Parts(
    (Entity("gray dog", "dog", ("gray",)), Entity("sand", "sand")), (Relation(0, "plays in", 1),)
)


def test_the_default_decomposer():
    parts = TAGGER.decompose("A man in a red hat is holding a ball while two kids watch.")
    assert parts.entities[1] == Entity("a red hat", "hat", ("red",))
    assert list(map(parts.triplet, parts.relations)) == [
        "a man in a red hat",
        "a man holding a ball",
        "two kids watch",
    ]
    assert TAGGER.decompose("?!") == Parts()


WORDS = st.sampled_from("a the man dog 's red in is while and runs , . ;".split())  # noqa: SIM905


@given(st.one_of(st.text(), st.lists(WORDS).map(" ".join)))
def test_any_text_decomposes_into_its_own_words(caption):
    parts = TAGGER.decompose(caption)
    assert all(entity.name and entity.phrase in normalise(caption) for entity in parts.entities)
    assert all(parts.triplet(relation) for relation in parts.relations)


def test_given_triplets():
    parts = from_triplets(["man, hold ,sign", ("man", "smile", "")])
    assert [entity.phrase for entity in parts.entities] == ["man", "sign"]
    assert parts.relations == (Relation(0, "hold", 1), Relation(0, "smile"))
    with pytest.raises(CiteError, match="not a triplet"):
        from_triplets(["man holds sign"])


@pytest.fixture(scope="module")
def chat_model(tmp_path_factory):
    return tiny_models.chat_model(tmp_path_factory.mktemp("chat"), json.dumps(REPLY))


def test_a_local_model(chat_model, tmp_path):
    decomposer = Prompted(LocalModel(chat_model, torch.device("cpu")), Cache(tmp_path))
    assert decomposer.decompose("A gray dog plays in the sand") == PARTS


def test_a_model_that_lacks_a_layer_is_not_left_random(chat_model, tmp_path):
    folder = Path(chat_model).copy(tmp_path / "cut")
    weights = load_file(folder / "model.safetensors")
    del weights["model.norm.weight"]
    save_file({k: v.clone() for k, v in weights.items()}, folder / "model.safetensors")
    with pytest.raises(CiteError, match=r"lack model\.norm\.weight"):
        LocalModel(str(folder), torch.device("cpu")).reply([])


def test_a_real_server_and_then_the_cache(chat_model, tmp_path):
    port = free_port()
    command = [Path(sys.executable).with_name("transformers"), "serve", chat_model]
    decomposer = Prompted(Endpoint(f"http://127.0.0.1:{port}/v1", chat_model), Cache(tmp_path))
    with running([*command, "--host", "127.0.0.1", "--port", port], port, tmp_path / "log"):
        assert decomposer.decompose("A gray dog plays in the sand") == PARTS
    assert decomposer.decompose("A gray dog plays in the sand") == PARTS


def saying(text):
    body = {"choices": [{"message": {"role": "assistant", "content": text}}]}
    return 200, {"content-type": "application/json"}, json.dumps(body).encode()


def failing(status):
    body = json.dumps({"error": {"message": f"Bad key {KEY}"}}).encode()
    return status, {"content-type": "application/json", "retry-after-ms": "1"}, body


@pytest.fixture
def ask(tmp_path, monkeypatch, caplog):
    """Decompose against a server that gives `answers` in turn, and then the last for good."""
    monkeypatch.setenv("CITE_API_KEY", KEY)
    monkeypatch.setenv("OPENAI_API_KEY", "for-another-server")
    monkeypatch.setattr("openai._base_client.INITIAL_RETRY_DELAY", 0.001)
    caplog.set_level(logging.INFO)

    def decompose(*answers, timeout=5):
        def answer(request):
            decompose.requests.append(request)
            chosen = answers[min(len(decompose.requests), len(answers)) - 1]
            return chosen or time.sleep(3 * timeout)

        with serving(answer) as address:
            chat = Endpoint(f"{address}/v1", "model", timeout)
            return Prompted(chat, Cache(tmp_path)).decompose('Say "hi"\n}')

    decompose.requests = []
    yield decompose
    written = [path.read_text() for path in tmp_path.rglob("*") if path.is_file()]
    assert KEY not in "".join([*written, *(r.getMessage() for r in caplog.get_records("call"))])


def test_passing_faults_are_retried(ask):
    strangers = REPLY | {"relations": [{"subject": "cat", "relation": "on"}]}
    fenced = saying(f"Here it is:\n```json\n{json.dumps(REPLY)}\n```")
    assert ask(failing(429), failing(503), saying(json.dumps(strangers)), fenced) == PARTS
    assert {request.headers["authorization"] for request in ask.requests} == {f"Bearer {KEY}"}
    first, _, _, retried, _ = (json.loads(request.body)["messages"] for request in ask.requests)
    assert json.loads(first[-1]["content"]) == 'Say "hi"\n}'
    assert "'cat' is in a relation" in retried[-1]["content"]


@pytest.mark.parametrize(
    ("answer", "requests", "message"),
    [
        (failing(429), 4, "rate limit"),
        (failing(500), 4, r"Bad key \(the key\)"),
        (failing(401), 1, "Set CITE_API_KEY"),
        (None, 4, "no answer in 0.2 s"),
        (saying("I cannot."), 3, "no valid reply"),
        (saying(json.dumps(REPLY | {"phrases": ["one"]})), 4, "1 phrases for 2 objects"),
        ((200, {"content-type": "text/html"}, b"<p>Welcome"), 1, "usually ends in /v1"),
    ],
)
def test_lasting_faults_are_named_without_the_key(ask, answer, requests, message):
    with pytest.raises(CiteError, match=message) as raised:
        ask(answer, timeout=5 if answer else 0.2)
    assert len(ask.requests) == requests
    assert KEY not in "".join(traceback.format_exception(raised.value))


@pytest.mark.parametrize("url", [f"http://me:{KEY}@127.0.0.1/v1", f"http://127.0.0.1/?key={KEY}"])
def test_a_key_in_the_address_is_refused(url):
    with pytest.raises(CiteError, match="environment variable") as raised:
        Endpoint(url, "model")
    assert KEY not in str(raised.value)


def test_a_model_that_reasons_is_asked_without_what_it_refuses(ask):
    body = {"error": {"message": "Unsupported value", "param": "temperature"}}
    refusal = 400, {"content-type": "application/json"}, json.dumps(body).encode()
    assert ask(refusal, saying(json.dumps(REPLY))) == PARTS
    first, second, _ = (json.loads(request.body).keys() for request in ask.requests)
    assert first - second == {"temperature", "max_completion_tokens"} and "max_tokens" not in first
