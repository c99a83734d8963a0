"""Tensors, the tape, the VJP table and tracing. Ops register themselves from above."""
