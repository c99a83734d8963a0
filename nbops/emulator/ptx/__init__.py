"""Reading PTX: from text to a flat listing of instructions, and its control flow."""
