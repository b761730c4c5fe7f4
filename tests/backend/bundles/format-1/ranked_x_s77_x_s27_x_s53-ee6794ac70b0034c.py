LAUNCHES_0 = Launches([('reduce_0', 0, [1, 7, 3, 4]), ('reduce_1', 0, [7, 2, 5, 6])], words=7, buffers=1)
LAUNCHES_3 = Launches([('reduce_2', 0, [1, 2, 3, 4])], words=4, buffers=0)


def unmet(s77, s27, s53, input_3):
    if not (s77 > 0):
        return 's77 > 0'
    if not (s27 > 0):
        return 's27 > 0'
    if not (s53 > 0):
        return 's53 > 0'
    return None


def forward(_given):
    [s77, s27, s53, input_3] = _given
    _given.clear()
    sum_2 = uninitialised((s77,), (1,), torch.float32, _device)
    LAUNCHES_0((input_3,), (sum_2,), (s53, s27 * s77, s27, s77, s27 * s77 * 4))
    sort = torch.ops.aten.sort.default(sum_2, -1, False)
    del sum_2
    getitem = operator.getitem(sort, 0)
    del sort
    sum_3 = uninitialised((s77, s27), (s27, 1), torch.float32, _device)
    LAUNCHES_3((input_3,), (sum_3,), (s53, s27 * s77))
    t = torch.ops.aten.t.default(sum_3)
    del sum_3
    return [with_strides(getitem, (1,)), with_strides(t, (1, s27))]


REPLAY = {'static': [], 'copied': [3], 'sizes': [0, 1, 2]}
