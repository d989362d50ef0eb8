import pytest

from gpumon_cli import settings
from gpumon_cli.commands import serve


@pytest.fixture
def settings_of():
    """What `gpumon serve` makes of a manifest's arguments and variables. It raises on any that it lacks."""

    def load(arguments, environment=None):
        assert arguments[0] == "serve"
        # The kubelet fills in this variable.
        args = serve.parser().parse_args([each.replace("$(NODE_NAME)", "node7") for each in arguments[1:]])
        ours = {name for name in environment or {} if name.startswith("GPUMON_")}
        assert ours <= set(map(settings.variable_of, vars(args)))
        sections = settings.load(serve.SECTIONS, args, environment or {})
        return {name: value for section in sections for name, value in vars(section).items()}

    return load
