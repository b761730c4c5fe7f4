// What convolutions need of their operands, whether those are floats or halves.

// To shared memory, with zeros for what is not `present`. An asynchronous copy moves four bytes or more.
template <int N>
DEVICE void copy_elements(Element* to, const Element* from, bool present) {
  if constexpr (N * sizeof(Element) >= 4) stream_async<N * sizeof(Element)>(to, from, present);
  else *to = present ? __ldg(from) : Element{};
}

// cuDNN leaves the bias to a second kernel, so on a GPU the reference rounds the sum before it too.
DEVICE float with_bias(float sum, float bias) { return round_on_gpu<Element>(sum) + bias; }
