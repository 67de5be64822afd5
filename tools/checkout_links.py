"""A Markdown extension for the site, which holds only docs/.

Pages link to examples and tests elsewhere in the checkout, and those links work when a page is read as
plain Markdown. On the site they would lead nowhere, so each is checked and then shown as a path.
"""

from os.path import normpath
from pathlib import Path
from xml.etree.ElementTree import Element

from markdown import Extension, Markdown
from markdown.treeprocessors import Treeprocessor
from zensical.extensions.context import ContextPreprocessor

ROOT = Path(__file__).resolve().parents[1]
DOCS = ROOT / "docs"


class CheckoutLinks(Treeprocessor):
    def run(self, root: Element) -> None:
        page = ContextPreprocessor.from_markdown(self.md).page.path
        for link in root.iter("a"):
            address = link.get("href", "")
            if not address.startswith("../"):
                continue
            target = Path(normpath((DOCS / page).parent / address.partition("#")[0]))
            if target.is_relative_to(DOCS):
                continue
            if not target.exists():
                raise FileNotFoundError(f"docs/{page} links to {address}, which does not exist")
            link.tag = "span"
            link.attrib = {"class": "in-checkout", "title": f"{target.relative_to(ROOT)} in the checkout"}


class CheckoutLinksExtension(Extension):
    def extendMarkdown(self, md: Markdown) -> None:
        # Links exist once the inline processor, at priority 20, has run.
        md.treeprocessors.register(CheckoutLinks(md), "checkout_links", 19)


def makeExtension() -> Extension:
    return CheckoutLinksExtension()
