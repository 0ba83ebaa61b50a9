"""Recording a running job to files: its steps, stacks, collectives and DDP's logging maps."""
