"""Small images, and a loopback server that also takes uploads and serves files."""

import base64
import email.policy
import io

import PIL.Image

from codeagent.core.messages import Image
from tests.support.model_server import ModelServer, Received, Status, _Handler

RED, BLUE = (255, 0, 0), (0, 0, 255)


def solid(colour=RED, size=(32, 32), mode="RGB"):
    return PIL.Image.new(mode, size, colour)


def saved(image, format="png", **options):
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def b64(data):
    return base64.b64encode(data).decode()


def opened(part):
    return PIL.Image.open(io.BytesIO(base64.b64decode(part.base64)))


def images_sent(request):
    return [part for message in request.messages for part in message.parts if isinstance(part, Image)]


def openai_drawing(**item):
    details = {"input_tokens_details": {"image_tokens": 60, "text_tokens": 40}}
    usage = {"input_tokens": 100, "output_tokens": 1000, "total_tokens": 1100, **details}
    return Status(200, {"created": 1, "data": [item or {"b64_json": b64(saved(solid()))}], "usage": usage})


def gemini_drawing(*parts, finish="STOP"):
    parts = parts or [{"inlineData": {"mimeType": "image/png", "data": b64(saved(solid()))}}]
    details = [{"modality": "IMAGE", "tokenCount": 900}]
    usage = {"promptTokenCount": 100, "candidatesTokenCount": 1000, "candidatesTokensDetails": details}
    candidate = {"content": {"role": "model", "parts": parts}, "finishReason": finish}
    return Status(200, {"candidates": [candidate], "usageMetadata": usage})


def png_file(data=None):
    return Status(200, data or saved(solid()), {"content-type": "image/png"})


class ImageServer(ModelServer):
    """The body of an upload is a list of its fields, each a name, a media type and bytes. That of a GET is None."""

    def __init__(self, *script, **options):
        super().__init__(*script, **options)
        self._http.RequestHandlerClass = _ImageHandler

    @property
    def connections(self):
        return len(self._connections)


class _ImageHandler(_Handler):
    streaming = False

    def do_GET(self):
        self._answer(None)

    def do_POST(self):
        if "multipart" not in (kind := self.headers["content-type"]):
            return super().do_POST()
        form = f"content-type: {kind}\r\n\r\n".encode() + self.rfile.read(int(self.headers["content-length"]))
        return self._answer(
            [_field(part) for part in email.message_from_bytes(form, policy=email.policy.HTTP).iter_parts()]
        )

    def _answer(self, body):
        headers = {name.lower(): value for name, value in self.headers.items()}
        self._perform(self.server.owner._next_step(Received(self.path, headers, body, self.client_address[1])))


def _field(part):
    return part.get_param("name", header="content-disposition"), part.get_content_type(), part.get_payload(decode=True)
