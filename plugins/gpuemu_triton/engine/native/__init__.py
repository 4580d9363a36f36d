"""The engine's instructions: small vector routines, each compiled the first time that a kernel needs it."""
