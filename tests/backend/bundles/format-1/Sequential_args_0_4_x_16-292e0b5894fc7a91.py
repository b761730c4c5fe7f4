LAUNCHES_0 = Launches([('custom_0', 0, [1, 2, 3])], words=3, buffers=0)


def unmet(*_):
    return None


def forward(_given):
    [input_0] = _given
    _given.clear()
    getitem = uninitialised((4, 16), (16, 1), torch.float32, _device)
    LAUNCHES_0((input_0,), (getitem,), (1,))
    return [with_strides(getitem, (16, 1))]


REPLAY = {'static': [], 'copied': [0], 'sizes': []}
