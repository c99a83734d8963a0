"""Streams that do their work as late as CUDA's rules allow, so that a missing wait shows."""


class CudaError(Exception):
    def __init__(self, status, message):
        super().__init__(message)
        self.status = status


CAPTURE_UNSUPPORTED, CAPTURE_INVALIDATED = 900, 901


class Work:
    """An action that runs, after the work it depends on, only when something waits for it."""

    def __init__(self, action, after):
        self.action, self.after = action, [work for work in after if work is not None]

    def finish(self):
        """Raises the first fault. Later work still runs, so none is left over for another test."""
        pending, faults = [self], []
        while pending:
            work = pending[-1]
            if work.after:
                pending.append(work.after.pop())
                continue
            action, work.action = pending.pop().action, None
            try:
                if action is not None:
                    action()
            except CudaError as fault:
                faults.append(fault)
        if faults:
            raise faults[0]


class Stream:
    def __init__(self, gpu, blocking):
        self.gpu = gpu
        self.blocking = blocking  # whether it takes turns with the default stream
        self.last = None
        self.captured = None  # the actions of the graph that is being captured
        self.capture_failed = False

    def enqueue(self, action, after=()):
        if self.captured is not None:
            self.captured += [action] if action else []
            return None
        default, streams = self.gpu.default_stream, self.gpu.streams
        ordered = [s for s in streams if s.blocking] if self is default else [self]
        if self.blocking:
            ordered.append(default)
        for stream in ordered:
            stream.refuse_in_capture()
        self.last = Work(action, [*(stream.last for stream in ordered), *after])
        return self.last

    def synchronize(self):
        self.refuse_in_capture()
        self.enqueue(None).finish()

    def refuse_in_capture(self):
        if self.captured is not None:
            self.capture_failed = True
            raise CudaError(CAPTURE_UNSUPPORTED, "not permitted while a stream is capturing")

    def begin_capture(self):
        if self is self.gpu.default_stream:
            raise CudaError(CAPTURE_UNSUPPORTED, "the default stream cannot be captured")
        self.refuse_in_capture()
        self.captured, self.capture_failed = [], False

    def end_capture(self):
        actions, self.captured = self.captured, None
        if actions is None or self.capture_failed:
            raise CudaError(CAPTURE_INVALIDATED, "the capture failed earlier")
        return actions
