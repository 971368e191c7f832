from tests.deployments.api.conftest import (  # noqa: F401
    app,
    deadlines,
    engine,
    max_context,
    model,
    observer,
)
