"""What has been learnt about one file."""

from __future__ import annotations

from dataclasses import dataclass, field

from torchshim._formats.kinds import Kind


class Damaged(ValueError):
    """The message says what is wrong, such as "its weights are cut off"."""


@dataclass
class Contents:
    kind: Kind = Kind.UNKNOWN
    damage: str = ""
    limit: str = ""
    """The limit at which reading stopped."""

    methods: list[str] = field(default_factory=list)
    training: bool | None = None
    has_code: bool = False
    traced_in_training: bool = False
    quantized: bool = False
    old_calls: set[str] = field(default_factory=set)
    """The calls that only an older torch accepts."""
    has_old_quantization: bool = False
    custom_operators: set[str] = field(default_factory=set)
    devices: set[str] = field(default_factory=set)
    """The devices that are constants in the code."""
    other_devices: set[str] = field(default_factory=set)
    """The devices in attributes, and "cuda" if the code calls `.cuda()`."""
    tensor_devices: set[str] = field(default_factory=set)
    members: list[tuple[str, Contents]] = field(default_factory=list)
    """The files inside it that need attention, however deep they lie."""

    @property
    def is_torchscript(self) -> bool:
        return self.kind in (Kind.TORCHSCRIPT, Kind.OLD_TORCHSCRIPT)

    def add_member(self, name: str, member: Contents) -> None:
        self.quantized |= member.quantized
        self.custom_operators |= member.custom_operators
        self.devices |= member.devices
        self.limit = self.limit or member.limit
        if member.is_torchscript or member.damage or member.has_code:
            self.members.append((name, member))
        for inner_name, inner in member.members:
            self.members.append(("/".join(filter(None, [name, inner_name])), inner))
