from codeagent.core.pixels import as_shown as as_shown
from codeagent.core.pixels import untrusted_png as untrusted_png
