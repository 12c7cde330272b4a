"""The ops' hooks. They stand outside `xpu_core_kernels`, so that listing plugins does not import PyTorch."""

from contextlib import AbstractContextManager

from pydantic import BaseModel

from xpu_core import Runtime, SelfTest, Unavailable, hookimpl


class Settings(BaseModel):
    patch: bool = False


@hookimpl
def xpu_config_sections() -> dict[str, type[BaseModel]]:
    return {"ops": Settings}


@hookimpl
def xpu_activate(runtime: Runtime) -> None:
    def patching() -> AbstractContextManager[object]:
        from xpu_core_kernels._hf.automatic import patching_new_models

        return patching_new_models(runtime.note)

    if runtime.config.section("ops", Settings).patch:
        runtime.when_imported("transformers.modeling_utils", patching)


@hookimpl
def xpu_self_tests() -> dict[str, SelfTest | Unavailable]:
    from xpu_core_kernels._self_tests import self_tests

    return self_tests()
