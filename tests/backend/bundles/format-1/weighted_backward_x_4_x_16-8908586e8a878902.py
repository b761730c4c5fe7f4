LAUNCHES_0 = Launches([('pointwise_0', 0, [1, 2, 3, 4, 5])], words=5, buffers=0)


def unmet(*_):
    return None


def forward(_given):
    [input_0, input_1, input_2] = _given
    _given.clear()
    mul = uninitialised((4, 16), (16, 1), torch.float32, _device)
    mul_1 = uninitialised((4, 16), (16, 1), torch.float32, _device)
    LAUNCHES_0((input_2, input_0, input_1), (mul, mul_1), ())
    del input_0, input_1, input_2
    return [with_strides(mul_1, (16, 1)), with_strides(mul, (16, 1))]


REPLAY = {'static': [], 'copied': [0, 1, 2], 'sizes': []}
