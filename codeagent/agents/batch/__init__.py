"""One agent over many inputs."""

from codeagent.agents.batch.methods import Batching, BatchOptions

__all__ = ["BatchOptions", "Batching"]
