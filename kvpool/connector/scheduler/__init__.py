"""The KV connector's side in the scheduler's process. It decides, and moves no bytes."""
