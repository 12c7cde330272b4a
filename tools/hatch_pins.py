"""A hatchling metadata hook that pins our packages to each other's version. Each package links to this file.

The version is written once, in `xpu_core/__init__.py`. A package lists its dependencies under
`[tool.hatch.metadata.hooks.custom]`, where `{version}` stands for it. An sdist has the result in its PKG-INFO.
"""

from hatchling.metadata.plugin.interface import MetadataHookInterface


class PinsHook(MetadataHookInterface):
    def update(self, metadata):
        def pinned(requirements):
            return [requirement.format(version=metadata["version"]) for requirement in requirements]

        metadata["dependencies"] = pinned(self.config["dependencies"])
        if extras := self.config.get("optional-dependencies"):
            metadata["optional-dependencies"] = {name: pinned(requirements) for name, requirements in extras.items()}
