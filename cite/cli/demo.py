"""`cite demo`: a page on this machine alone, to try a model."""

import html
import os
import signal
import tempfile
import warnings
from argparse import Namespace
from functools import lru_cache
from typing import Any

from cite.errors import CiteError, import_extra
from cite.grounding.grounder import Grounder, load
from cite.grounding.questions import check_text
from cite.matching.tagger import Tagger

LOOPBACK = "127.0.0.1"
LARGEST_UPLOAD = "200mb"
MAX_PHRASES = 64


def build_page(grounder: Grounder) -> Any:
    import gradio

    encode, tagger = lru_cache(maxsize=8)(grounder.encode), Tagger()

    def find(photo: str | None, typed: str, caption: str) -> tuple[Any, list[list[str]]]:
        try:
            check_text(caption, "The caption")
            phrases = [line.strip() for line in typed.splitlines() if line.strip()]
            phrases = phrases or [entity.phrase for entity in tagger.decompose(caption).entities]
            if not photo or not 0 < len(phrases) <= MAX_PHRASES:
                raise CiteError(
                    f"Give a photo, and 1 to {MAX_PHRASES} phrases or a caption that names things."
                )
            hits = grounder.ground(encode(photo), phrases, caption.strip() or None)
        except CiteError as error:
            raise gradio.Error(html.escape(str(error)), print_exception=False) from None
        rows = [
            [
                hit.phrase,
                f"{hit.score:.2f}",
                f"{hit.presence:.2f}" + " (absent?)" * (not hit.present),
                ", ".join(f"{value:.0f}" for value in hit.box),
            ]
            for hit in hits
        ]
        return hits.draw(), rows

    with gradio.Blocks(title="CITE", analytics_enabled=False) as page:
        gradio.Markdown("# CITE\nDrop a photo, and say what to find in it.")
        with gradio.Row():
            with gradio.Column(scale=2):
                # The file as it is, so that it is read exactly as `cite ground` would read it.
                photo = gradio.Image(
                    label="Photo", type="filepath", image_mode=None, sources=["upload"], height=280
                )
                phrases = gradio.Textbox(label="Phrases", info="One a line", lines=3)
                caption = gradio.Textbox(
                    label="Caption", info="Optional. With no phrases above, its own are found."
                )
                button = gradio.Button("Find", variant="primary")
            with gradio.Column(scale=3):
                picture = gradio.Image(label="Boxes", format="jpeg", buttons=["download"])
                table = gradio.Dataframe(
                    headers=["Phrase", "Score", "Presence", "Box"],
                    datatype="str",
                    interactive=False,
                    wrap=True,
                )
        gradio.on([button.click, caption.submit], find, [photo, phrases, caption], [picture, table])
    return page


def run(options: Namespace) -> None:
    for name in {"SIGTERM", "SIGHUP"} & vars(signal).keys():  # so that the uploads are deleted
        signal.signal(getattr(signal, name), signal.default_int_handler)
    with tempfile.TemporaryDirectory(prefix="cite-demo-") as uploads:
        os.environ.update(GRADIO_ANALYTICS_ENABLED="False", GRADIO_TEMP_DIR=uploads)
        # Such as FastAPI's, of the way that Gradio calls it, which no user can mend.
        warnings.filterwarnings("ignore", module="gradio")
        gradio = import_extra("gradio", "cite demo", "demo")
        grounder = load(options.checkpoint, options.device)
        grounder.model.source.prepare()
        page = build_page(grounder)
        try:
            _, address, _ = page.launch(
                server_name=LOOPBACK,
                server_port=options.port,
                share=False,
                quiet=True,
                prevent_thread_lock=True,
                max_file_size=LARGEST_UPLOAD,
                footer_links=[],
                ssr_mode=False,
                # The default fonts would be fetched from Google.
                theme=gradio.themes.Default(font=["system-ui"], font_mono=["monospace"]),
            )
        except OSError as error:
            raise CiteError("That port is in use. Choose another with --port.") from error
        print(f"Open {address} in a browser. Ctrl-C stops it.", flush=True)
        page.block_thread()
