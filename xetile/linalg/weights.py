from xetile.hardware import dtypes


def add_operands(data, names, a, b):
    left, right = data.add(names[0], a), data.add(names[1], b)
    return left, right, None, dtypes.promote(left.dtype, right.dtype)


class Weights:
    pass
