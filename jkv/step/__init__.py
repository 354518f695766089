"""A step: `call` checks it, `plan` says what each row reads and writes, and a back end runs it. Begin at `attend`."""
