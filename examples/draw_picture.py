"""Draw a picture: CODEAGENT_MODEL refines your words, and an image model draws them."""

import argparse
import sys
from pathlib import Path

from codeagent import AgentError, ImageGenerationAgent

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("image_model", help="openai:NAME, google:NAME or compatible:NAME")
parser.add_argument("subject", nargs="?", default="a lighthouse in a storm")
parser.add_argument("--output", type=Path, default=Path("picture.png"))
arguments = parser.parse_args()
if arguments.output.exists():
    sys.exit(f"{arguments.output} exists already. Name another file with --output.")

try:
    picture = ImageGenerationAgent(image_model=arguments.image_model).answer(arguments.subject)
except AgentError as error:
    sys.exit(error.message)

picture.image.save(arguments.output)
print(f"Saved {arguments.output}, drawn from the prompt: {picture.text}")
