from tests.deployments.api.conftest import (  # noqa: F401
    app,
    budget,
    deadlines,
    engine,
    max_context,
    model,
    observer,
)
