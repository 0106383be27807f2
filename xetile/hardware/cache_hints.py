"""Which pairs of L1 and L2 hints each action accepts, and the 3-bit codes that messages carry for them."""

from xetile.hardware.enums import as_member, cache_hint, lsc_action

_LOADS = {
    ("none", "none"): 0,
    ("uncached", "uncached"): 1,
    ("uncached", "cached"): 2,
    ("cached", "uncached"): 3,
    ("cached", "cached"): 4,
    ("streaming", "uncached"): 5,
    ("streaming", "cached"): 6,
    ("read_invalidate", "cached"): 7,
}
_STORES = {
    ("none", "none"): 0,
    ("uncached", "uncached"): 1,
    ("uncached", "write_back"): 2,
    ("write_through", "uncached"): 3,
    ("write_through", "write_back"): 4,
    ("streaming", "uncached"): 5,
    ("streaming", "write_back"): 6,
    ("write_back", "write_back"): 7,
}
_CODES = {
    lsc_action.load: _LOADS,
    lsc_action.prefetch: {pair: code for pair, code in _LOADS.items() if 1 <= code <= 6},
    lsc_action.store: _STORES,
    lsc_action.atomic: {pair: code for pair, code in _STORES.items() if code <= 2},
}


def is_legal(action: lsc_action, l1: cache_hint, l2: cache_hint) -> bool:
    return (l1.name, l2.name) in _CODES[action]


def get_cache_hint_code(action: lsc_action | str, l1: cache_hint | str, l2: cache_hint | str) -> int:
    """The code of the pair for `action`. ValueError lists the legal pairs if this is not one."""
    action = as_member(lsc_action, action, "action")
    pair = as_member(cache_hint, l1, "l1").name, as_member(cache_hint, l2, "l2").name
    if pair not in _CODES[action]:
        legal = ", ".join(f"({first}, {second})" for first, second in _CODES[action])
        raise ValueError(f"l1={pair[0]} with l2={pair[1]} is not a legal {action.name} hint; use one of {legal}")
    return _CODES[action][pair]


def check_lsc_cache_hint(action: lsc_action | str, l1: cache_hint | str, l2: cache_hint | str) -> None:
    """Raise ValueError unless `action` accepts the pair."""
    get_cache_hint_code(action, l1, l2)


def get_load_cache_hint_code(l1: cache_hint | str, l2: cache_hint | str) -> int:
    return get_cache_hint_code(lsc_action.load, l1, l2)


def get_prefetch_cache_hint_code(l1: cache_hint | str, l2: cache_hint | str) -> int:
    return get_cache_hint_code(lsc_action.prefetch, l1, l2)


def get_store_cache_hint_code(l1: cache_hint | str, l2: cache_hint | str) -> int:
    return get_cache_hint_code(lsc_action.store, l1, l2)


def get_atomic_cache_hint_code(l1: cache_hint | str, l2: cache_hint | str) -> int:
    return get_cache_hint_code(lsc_action.atomic, l1, l2)
