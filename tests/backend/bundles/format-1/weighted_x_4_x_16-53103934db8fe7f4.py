LAUNCHES_0 = Launches([('reduce_0', 0, [1, 2, 3])], words=3, buffers=0)


def unmet(*_):
    return None


def forward(_given):
    [input_0, input_1] = _given
    _given.clear()
    sum_1 = uninitialised((4,), (1,), torch.float32, _device)
    LAUNCHES_0((input_0, input_1), (sum_1,), ())
    return [with_strides(sum_1, (1,)), with_strides(input_0, (16, 1)), with_strides(input_1, (16, 1))]


REPLAY = {'static': [], 'copied': [0, 1], 'sizes': []}
