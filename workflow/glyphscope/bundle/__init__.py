"""The paper bundle: both papers' figures and tables, and a LaTeX document that includes them."""

from pathlib import Path

TEMPLATE_DIRECTORY = Path(__file__).with_name("templates")
