"""The race: the same traffic through two replicas of `vllm serve`, with kvpool and with each of its peers.

`traffic` makes the requests, `contenders` starts each one's store, and `platforms` starts the replicas.
`heat` plays the traffic to one contender, `scores` compares the heats, and `command` runs it all.
"""

from benchmarks.race.command import main

__all__ = ["main"]
