"""MkDocs hooks that give the site the files outside `docs/` to which the manual links."""

from pathlib import Path
from typing import Any

from mkdocs.structure.files import File

ROOT = Path(__file__).parents[1]


def on_files(files: Any, config: Any) -> None:
    examples = (path for path in (ROOT / "examples").rglob("*") if path.is_file())
    sources = {"index.md": ROOT / "README.md", "changelog.md": ROOT / "CHANGELOG.md"}
    sources["LICENSE"] = ROOT / "LICENSE"
    for path in examples:
        if not {"node_modules", "__pycache__"} & set(path.parts):
            sources[path.relative_to(ROOT).as_posix()] = path
    for name, path in sources.items():
        files.append(File.generated(config, name, abs_src_path=str(path)))


def on_page_markdown(markdown: str, **_: Any) -> str:
    markdown = markdown.replace("](CHANGELOG.md", "](changelog.md")
    return markdown.replace("](docs/", "](").replace("](../examples/", "](examples/")
