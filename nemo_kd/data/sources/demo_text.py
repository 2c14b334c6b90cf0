"""The demo's corpus: the prose that ships with Python."""

from pathlib import Path

from nemo_kd.config.data import DataConfig
from nemo_kd.files.cache import cached_folder
from nemo_kd.files.hashing import digest

NAME = "pydoc://topics"


def with_demo_text(config: DataConfig, cache_dir: Path) -> DataConfig:
    """If `data.path` names the demo's corpus, write that into the cache and point there."""
    if config.path != NAME:
        return config
    from pydoc_data.topics import topics

    # Topics repeat each other's paragraphs, which would leak into the held-out part.
    paragraphs = dict.fromkeys(paragraph for topic in topics.values() for paragraph in topic.split("\n\n"))
    text = "\n\n".join(paragraph for paragraph in paragraphs if paragraph.strip())
    folder = cached_folder(
        cache_dir / "demo" / digest(text), lambda staged: (staged / "topics.txt").write_text(text, encoding="utf-8")
    )
    return config.model_copy(update={"path": str(folder / "topics.txt")})
