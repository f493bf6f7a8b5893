"""The citations of the two papers that the study reproduces."""

from typing import NamedTuple


class Citation(NamedTuple):
    id: str
    short_name: str  # for running text and tables
    authors: tuple[str, ...]
    title: str
    source: str  # the institution or the series

    @property
    def author_list(self) -> str:
        *others, last = self.authors
        return f"{', '.join(others)} and {last}" if others else last

    @property
    def text(self) -> str:
        return f"{self.author_list}. {self.title}. {self.source}."


UCHIDA = Citation(
    id="uchida",
    short_name="Uchida et al.",
    authors=("Seiichi Uchida", "Wenjie Cai", "Akira Yoshida", "Yaokai Feng"),
    title="Watching Pattern Distribution via Massive Character Recognition",
    source="Kyushu University",
)
MARGULIS = Citation(
    id="margulis",
    short_name="Margulis",
    authors=("George Margulis",),
    title="Optical Character Recognition: Classification of Handwritten Digits and Computer Fonts",
    source="CS229 final report",
)
CITATIONS = (UCHIDA, MARGULIS)
