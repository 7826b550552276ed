from tests.stores.conftest import isolated, opened

__all__ = ["isolated", "opened"]
