"""Infrastructure for every stage: errors, logging, devices, memory, atomic writes and the Trainer factory."""
