"""Models that draw and edit images: `get_image_model("provider:name")`."""

from codeagent.models.images.model import Drawing, ImageModel, ImageRequest, Size
from codeagent.models.images.remote import get_image_model

__all__ = ["Drawing", "ImageModel", "ImageRequest", "Size", "get_image_model"]
