"""Language models that answer a chat: behind an OpenAI-compatible endpoint, or in this process."""

import os
from functools import cached_property, partial
from typing import Any, Protocol
from urllib.parse import urlsplit

import torch

from cite.errors import CiteError, import_extra, reason
from cite.features.hub import PATTERNS, load_network, load_pretrained, snapshot

Messages = list[dict[str, str]]

# Not OPENAI_API_KEY, which would then go to any server that the user tries.
KEY_VARIABLE = "CITE_API_KEY"
LONGEST_REPLY = 400  # tokens
RETRIES = 3


class Chat(Protocol):
    def identity(self) -> dict[str, Any]: ...

    def reply(self, messages: Messages) -> str: ...


class Endpoint:
    """Time-outs, rate limits and server errors are retried a few times, with growing waits."""

    def __init__(self, url: str, model: str, timeout: float = 60) -> None:
        openai = import_extra("openai", "A language model's endpoint", "llm")
        address = urlsplit(url)
        if address.scheme not in ("http", "https") or "@" in address.netloc or address.query:
            raise CiteError(
                "The endpoint must be a plain URL such as http://localhost:8000/v1. "
                f"A key goes in the environment variable {KEY_VARIABLE}."
            )
        key = os.environ.get(KEY_VARIABLE, "").strip()
        if not (key.isascii() and key.isprintable()):
            raise CiteError(f"{KEY_VARIABLE} has characters that no key has. Copy it again.")
        self.url, self.model, self.timeout = url.rstrip("/"), model, timeout
        self.client = openai.OpenAI(
            base_url=url, api_key=key or "(none)", timeout=timeout, max_retries=RETRIES
        )
        self.options = {"temperature": 0, "max_completion_tokens": LONGEST_REPLY}

    def identity(self) -> dict[str, Any]:
        return {"name": self.url, "model": self.model}

    def reply(self, messages: Any) -> str:
        import openai

        tries = f"{RETRIES + 1} times"
        try:
            return self._completion(messages).choices[0].message.content or ""
        except openai.APITimeoutError:
            problem = f"gave no answer in {self.timeout:g} s, {tries}"
        except openai.APIConnectionError:
            problem = f"could not be reached, {tries}. Check that it is running"
        except openai.RateLimitError:
            problem = f"was over its rate limit, {tries}. Run again later: replies are cached"
        except openai.AuthenticationError, openai.PermissionDeniedError:
            problem = f"refused the key. Set {KEY_VARIABLE}"
        except openai.APIStatusError as error:
            said = reason(error).replace(self.client.api_key, "(the key)")[:300]
            problem = f"failed ({said})"
        except openai.OpenAIError, AttributeError, IndexError, TypeError, ValueError:
            problem = "did not answer as a chat endpoint does. Its URL usually ends in /v1"
        # Outside the handlers, so that no traceback holds a reply that may quote the key.
        raise CiteError(f"The language model at {self.url} {problem}.")

    def _completion(self, messages: Any) -> Any:
        import openai

        ask = partial(self.client.chat.completions.create, model=self.model, messages=messages)
        try:
            return ask(**self.options)
        except openai.BadRequestError as error:
            if error.param not in self.options:
                raise
        # A model that reasons refuses a temperature, and would spend the limit on its thoughts.
        self.options = {}
        return ask()


class LocalModel:
    def __init__(self, model: str, device: torch.device) -> None:
        self.model = model
        self.hub = snapshot(model, None, ("*.jinja", *PATTERNS))
        self.device = device

    def identity(self) -> dict[str, Any]:
        return {"model": self.model, "revision": self.hub.revision}

    @cached_property
    def loaded(self) -> tuple[Any, Any]:
        from transformers import AutoModelForCausalLM, AutoTokenizer

        tokenizer = load_pretrained(AutoTokenizer, self.hub.folder)
        if not tokenizer.chat_template:
            raise CiteError(f"{self.model} is not a chat model: it has no chat template.")
        dtype = "auto" if self.device.type == "cuda" else torch.float32
        network = load_network(
            AutoModelForCausalLM, self.hub.folder, use_safetensors=True, dtype=dtype
        )
        return tokenizer, network.to(self.device)

    def reply(self, messages: Messages) -> str:
        tokenizer, network = self.loaded
        prompt = tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, return_tensors="pt"
        ).to(self.device)
        tokens = network.generate(**prompt, max_new_tokens=LONGEST_REPLY, do_sample=False)
        return tokenizer.decode(tokens[0, prompt["input_ids"].shape[1] :], skip_special_tokens=True)
