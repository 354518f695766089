"""A step: `call` checks it, `plan` says what each row reads and writes, and `chunks` runs it. Begin at `attend`."""
