"""The table of GPUs: multiprocessors, shared memory, bandwidth and peak rates."""

from dataclasses import dataclass, replace

from nbops.errors import DeviceError

KIB = 1024
MIB = 1024 * KIB
CHUNK = 16  # bytes in a thread's widest access
OLDEST_CAPABILITY = 75  # CUDA 13 compiles for nothing older
REGISTERS_PER_SM = 64 * KIB
EMULATED = "Emulated"  # how a GPU's name starts when the emulator is behind its driver
_REGISTER_GRANULE = 8
_SHARED_RESERVED_PER_BLOCK = KIB


@dataclass(frozen=True)
class GpuSpec:
    name: str
    capability: int  # 80 for sm_80
    sms: int
    shared_per_block: int  # with the opt-in
    threads_per_sm: int
    l2_bytes: int
    bytes_per_second: float
    tensor_flops: float  # dense float16 with float32 accumulation
    float32_flops: float
    float64_flops: float
    failed: tuple[str, ...] = ()  # main loops and features that gave wrong answers on this very GPU

    @property
    def arch(self) -> str:
        return f"sm_{self.capability}"

    @property
    def clock(self) -> float:
        float32_lanes = 64 if self.capability <= 80 else 128  # per multiprocessor
        return self.float32_flops / (2 * float32_lanes * self.sms)

    @property
    def l2_bytes_per_second(self) -> float:
        """What published GEMM rates need at their tile sizes.

        Consumer GPUs have slow DRAM, but an L2 that scales with the chip.
        """
        per_sm = 64e9 if self.capability == 90 else 35e9
        return max(2.5 * self.bytes_per_second, per_sm * self.sms)

    def blocks_per_sm(self, threads: int, registers: int, shared_bytes: int) -> int:
        """How many such blocks one multiprocessor holds at once."""
        threads = -(-threads // 32) * 32
        registers = -(-max(registers, 1) // _REGISTER_GRANULE) * _REGISTER_GRANULE
        reserved = _SHARED_RESERVED_PER_BLOCK if self.capability >= 80 else 0
        return min(
            32 if self.threads_per_sm == 2048 else 16,
            self.threads_per_sm // threads,
            REGISTERS_PER_SM // (threads * registers),
            (self.shared_per_block + reserved) // max(shared_bytes + reserved, 1),
        )


# NVIDIA's data sheets, except Hopper's memory and tensor rates, which are what cuBLAS and a
# device-to-device copy reach.
_H100 = GpuSpec("h100", 90, 132, 227 * KIB, 2048, 50 * MIB, 3.0e12, 790e12, 67e12, 34e12)
TARGETS = {
    spec.name: spec
    for spec in (
        GpuSpec("t4", 75, 40, 64 * KIB, 1024, 4 * MIB, 0.32e12, 65e12, 8.1e12, 0.25e12),
        GpuSpec("a100", 80, 108, 163 * KIB, 2048, 40 * MIB, 2.0e12, 312e12, 19.5e12, 9.7e12),
        GpuSpec("rtx3090", 86, 82, 99 * KIB, 1536, 6 * MIB, 0.94e12, 71e12, 35.6e12, 0.56e12),
        GpuSpec("rtx4090", 89, 128, 99 * KIB, 1536, 72 * MIB, 1.0e12, 165e12, 82.6e12, 1.3e12),
        _H100,
        replace(_H100, name="h200", l2_bytes=60 * MIB, bytes_per_second=4.3e12),
    )
}


def target_spec(target: str) -> GpuSpec:
    """The GPU named ``"h100"``, or the first one in the table with the architecture ``"sm_90"``."""
    wanted = str(target).lower().replace(" ", "")
    for spec in TARGETS.values():
        if wanted in (spec.name, spec.arch):
            return spec
    if wanted.startswith("sm_") and wanted[3:].isdigit():
        require_supported(int(wanted[3:]), target)
    known = ", ".join(f"{spec.name} ({spec.arch})" for spec in TARGETS.values())
    raise ValueError(f"target must be one of {known}, got {target!r}")


def nearest_spec(capability: int, name: str) -> GpuSpec:
    """The table's GPU whose rates per multiprocessor best stand in for an unlisted one."""
    spelled = name.lower().replace(" ", "")
    return min(
        TARGETS.values(),
        key=lambda spec: (abs(spec.capability - capability), spec.name not in spelled),
    )


def is_emulated(name: str) -> bool:
    """Whether the emulator is behind the driver. Such a GPU gets small problems, untimed."""
    return name.startswith(EMULATED)


def require_supported(capability: int, name: str) -> None:
    if capability < OLDEST_CAPABILITY:
        raise DeviceError(
            f"device {name} has compute capability {capability / 10}; "
            f"nbops needs {OLDEST_CAPABILITY / 10} or later"
        )
