"""A document as one HTML file that needs nothing else, and runs no script."""

import base64
import html
import os
from pathlib import Path

from jinja2 import Environment, StrictUndefined

from spherical_steering.errors import SteeringError, check_extra
from spherical_steering.files import as_path, check_writable, write_atomically
from spherical_steering.reports.document import Chart, Document
from spherical_steering.reports.figures import draw

TEMPLATE = Path(__file__).with_name("page.html")


def render(document: Document) -> str:
    def image(chart: Chart) -> str:
        return "data:image/svg+xml;base64," + base64.b64encode(draw(chart, "svg")).decode()

    environment = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True)
    angles = [angle for s in document.sections for each in s.samples for _, angle in each.pieces]
    template = environment.from_string(TEMPLATE.read_text(encoding="utf-8"))
    return template.render(page=document, image=image, widest=max([1e-9, *angles]))


def embedded(document: Document) -> str:
    """For a notebook. The frame keeps the page's styles and the notebook's apart."""
    page = html.escape(render(document))
    return f'<iframe sandbox srcdoc="{page}" style="width:100%;height:40rem;border:0"></iframe>'


def check_page(path: Path) -> None:
    """Lets a long job fail at its start."""
    if path.suffix.lower() not in (".html", ".htm"):
        raise SteeringError(f"{path} is to be a page. Give it a name that ends in .html.")
    check_writable(path)
    check_extra("plots", "matplotlib")


def save_page(document: Document, path: str | os.PathLike) -> None:
    check_page(as_path(path))
    write_atomically(as_path(path), render(document).encode(errors="replace"))


def check_with_files(path: Path) -> None:
    check_page(path)
    if (folder := _folder_beside(path)).exists():
        if not folder.is_dir():
            raise SteeringError(f"{folder} is in the way of the page's figures. Use another name.")
        check_writable(folder / "results.json")


def _folder_beside(path: Path) -> Path:
    return path.with_name(f"{path.stem}_files")


def save_with_files(document: Document, path: Path, results: str) -> None:
    """Beside the page, a folder of the same name holds the results as JSON and each figure."""
    save_page(document, path)
    folder = _folder_beside(path)
    try:
        folder.mkdir(exist_ok=True)
    except OSError as error:
        raise SteeringError(f"Cannot make {folder}: {error.strerror}. Use another name.") from error
    write_atomically(folder / "results.json", results.encode())
    for chart in (section.chart for section in document.sections if section.chart):
        for kind in ("pdf", "png"):
            write_atomically(folder / f"{chart.name}.{kind}", draw(chart, kind))
