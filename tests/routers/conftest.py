from tests.connector.conftest import world  # noqa: F401
