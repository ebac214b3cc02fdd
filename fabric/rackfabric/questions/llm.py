"""The public functions about language models."""

from rackfabric.questions.search_layouts import search_layouts
from rackfabric.questions.serve import serve
from rackfabric.questions.train import train

__all__ = ["search_layouts", "serve", "train"]
