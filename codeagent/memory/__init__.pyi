from .embedders import Embedder as Embedder
from .graph import Graph as Graph
from .memory import Memory as Memory
from .records import Edge as Edge
from .records import Node as Node
from .records import Recollection as Recollection
from .redis_history import RedisHistory as RedisHistory
