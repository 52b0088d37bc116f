"""The platform that keeps SGLang on the CPU, with a cache pool that holds no bytes."""

import os
from typing import Any

from sglang.srt.platforms.interface import PlatformEnum, SRTPlatform

from ferrule._abi import Status
from ferrule._errors import Error
from ferrule.sglang import NAME, seam


class FerrulePlatform(SRTPlatform):
    _enum = PlatformEnum.OOT
    device_name = "cpu"
    device_type = "cpu"

    def get_device(self, device_id: int = 0) -> str:
        return "cpu"

    def get_device_total_memory(self, device_id: int = 0) -> int:
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")

    def get_compile_backend(self, mode: str | None = None) -> str:
        """Otherwise the first repetition penalty halts every request, to run a C++ compiler."""
        return "eager"

    def apply_server_args_defaults(self, server_args: Any) -> None:
        """Too late to choose the parser, but the one place where SGLang heeds a failure."""
        if server_args.model_config_parser != NAME:
            seam.check()
            raise Error(
                f"SGLANG_PLATFORM is {NAME}, but SGLang has not run Ferrule's plugin. If "
                f"SGLANG_PLUGINS is set, it must list {NAME}; otherwise the log has the cause",
                Status.UNSUPPORTED,
            )

    def get_kv_pool_cls(self, *, kind: str) -> Any:
        # This needs parts of SGLang that first need a platform.
        from sglang.srt.mem_cache.memory_pool import NoOpMHATokenToKVPool

        return NoOpMHATokenToKVPool if kind == "mha" else None
