"""`cite demo`: a page on this machine alone, to try a model."""

import html
import os
import signal
import tempfile
import warnings
from argparse import Namespace
from functools import lru_cache
from pathlib import Path
from typing import Any

from cite.drawing import draw_photo
from cite.errors import CiteError, import_extra
from cite.grounding.grounder import Grounder, load
from cite.grounding.questions import check_text
from cite.grounding.results import Hits
from cite.matching.tagger import Tagger

LOOPBACK = "127.0.0.1"
LARGEST_UPLOAD = "200mb"
MAX_PHRASES = 64
STYLE = """
.hits { width: 100%; }
.hits td:first-child { overflow-wrap: anywhere; }
.hits td, .hits th { padding: 0.3em 0.5em !important; text-align: left; }
.refusal { border-left: 4px solid #dc2626; padding: 0.5em 0.8em; overflow-wrap: anywhere; }
"""
# The default fonts would be fetched from Google, and the default greys are too faint.
FONTS = {"font": ["system-ui"], "font_mono": ["monospace"]}
COLOURS = {
    "body_text_color_subdued": "#52525b",
    "body_text_color_subdued_dark": "#d4d4d8",
    "button_primary_background_fill": "#c2410c",
}
PREVIEW_SIDE = 800


def phrases_in(typed: str, caption: str, tagger: Tagger) -> list[str]:
    check_text(caption, "The caption")
    phrases = [line.strip() for line in typed.splitlines() if line.strip()]
    if not (phrases or caption.strip()):
        raise CiteError("Type a phrase to find, or a caption.")
    phrases = phrases or [entity.phrase for entity in tagger.decompose(caption).entities]
    if not phrases:
        raise CiteError("The caption names nothing to find. Type a phrase.")
    if len(phrases) > MAX_PHRASES:
        raise CiteError(f"There are {len(phrases)} phrases. Give at most {MAX_PHRASES}.")
    return phrases


def as_text(text: str) -> str:
    """Gradio also reads braces in HTML as a template's."""
    return html.escape(text).replace("{", "&#123;")


def as_table(hits: Hits) -> str:
    rows = [
        (
            as_text(hit.phrase),
            f"{hit.score:.2f}",
            f"{hit.presence:.2f}" + " (absent?)" * (not hit.present),
            ", ".join(f"{value:.0f}" for value in hit.box),
        )
        for hit in hits
    ]
    head = "".join(f"<th>{name}</th>" for name in ("Phrase", "Score", "Presence", "Box"))
    lines = [head, *("".join(f"<td>{cell}</td>" for cell in row) for row in rows)]
    return f"<table class='hits'><tr>{'</tr><tr>'.join(lines)}</tr></table>"


def build_page(grounder: Grounder) -> Any:
    import gradio

    encode, tagger = lru_cache(maxsize=8)(grounder.encode), Tagger()

    def refusal(error: CiteError, photo: str | None) -> tuple[None, str]:
        """An upload's folder means nothing to the user."""
        said = str(error).replace(photo, Path(photo).name) if photo else str(error)
        return None, f"<p class='refusal' role='alert'>{as_text(said)}</p>"

    def preview(photo: str | None) -> tuple[Any, str]:
        try:
            return photo and draw_photo(photo, [], PREVIEW_SIDE), ""
        except CiteError as error:
            return refusal(error, photo)

    def find(photo: str | None, typed: str, caption: str) -> tuple[Any, str]:
        try:
            if not photo:
                raise CiteError("Choose a photo first.")
            phrases = phrases_in(typed, caption, tagger)
            hits = grounder.ground(encode(photo), phrases, caption.strip() or None)
        except CiteError as error:
            return refusal(error, photo)
        return hits.draw(), as_table(hits)

    with gradio.Blocks(title="CITE", analytics_enabled=False) as page:
        gradio.Markdown("# CITE\nDrop a photo, and say what to find in it.")
        with gradio.Row():
            with gradio.Column(scale=2):
                # The file as it is, so that it is read exactly as `cite ground` would read it.
                photo = gradio.File(label="Photo", height=150)
                phrases = gradio.Textbox(label="Phrases", info="One a line", lines=3)
                caption = gradio.Textbox(
                    label="Caption", info="Optional. With no phrases above, its own are found."
                )
                button = gradio.Button("Find", variant="primary")
            with gradio.Column(scale=3):
                picture = gradio.Image(
                    show_label=False, format="jpeg", buttons=["download"], interactive=False
                )
                answer = gradio.HTML()
        photo.change(preview, photo, [picture, answer])
        gradio.on(
            [button.click, caption.submit], find, [photo, phrases, caption], [picture, answer]
        )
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
                theme=gradio.themes.Default(**FONTS).set(**COLOURS),
                css=STYLE,
            )
        except OSError as error:
            raise CiteError("That port is in use. Choose another with --port.") from error
        print(f"Open {address} in a browser. Ctrl-C stops it.", flush=True)
        page.block_thread()
