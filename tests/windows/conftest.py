from tests.support.wine import windows

__all__ = ["windows"]
