// The fused producers. fp8/kernels/operands.py packs their records.
#include "../producers.h"

#include "../binding.h"

namespace fp8::binding {

struct ProducerKernels {
    static py::tuple part(Fields f, size_t index) { return f[index].cast<py::tuple>(); }
    static Matrix matrix_at(Fields f, size_t index) { return f.empty() ? Matrix{} : matrix(part(f, index)); }

    static Guard* guard_at(int64_t address) { return reinterpret_cast<Guard*>(address); }

    static Dropout dropout(Fields f) {
        if (f.empty()) return {};
        return {noise(part(f, 0)), uint32_t(integer(f, 1)), real(f, 2)};
    }

    static Norm norm(Fields f) {
        if (f.empty()) return {};
        return {matrix_at(f, 0), matrix_at(f, 1), real(f, 2), real(f, 3), integer(f, 4) != 0, floats_at(integer(f, 5))};
    }

    static Heads heads(Fields f) {
        if (f.empty()) return {};
        return {reinterpret_cast<char*>(integer(f, 0)), integer(f, 1), integer(f, 2), integer(f, 3),
                Format(integer(f, 4))};
    }

    static Rotation rotation(Fields f) {
        if (f.empty()) return {};
        const auto size = [&](size_t index) { return uint32_t(integer(f, index)); };
        return {heads(part(f, 0)), heads(part(f, 1)), heads(part(f, 2)), matrix_at(f, 3), matrix_at(f, 4),
                size(5),           size(6),           size(7),           size(8)};
    }

    template <class Place>
    static void define(py::module_ m) {
        m.def("produce", [](int64_t place, int function, Fields out, Fields first, Fields second, Fields grad,
                            Fields dropped, Fields normed, Fields rotated) {
            start<Place>(Produce{Function(function), integer(out, 0), integer(out, 1), matrix_at(out, 2),
                                 matrix_at(out, 3), floats_at(integer(out, 4)), floats_at(integer(out, 5)),
                                 floats_at(integer(out, 6)), guard_at(integer(out, 7)), matrix_at(first, 0),
                                 matrix_at(first, 1), matrix_at(first, 2), matrix_at(second, 0), matrix_at(second, 1),
                                 matrix_at(second, 2), matrix(grad), dropout(dropped), norm(normed), rotation(rotated)},
                         place);
        });
        m.def("add_norm", [](int64_t place, Fields source, Fields addend, Fields bias, Fields dropped, Fields total,
                             Fields saved, Fields normed, Fields target, int64_t amax, int64_t bound, int64_t guard) {
            start<Place>(AddNorm{matrix(source), matrix(addend), matrix(bias), dropout(dropped), matrix(total),
                                 matrix(saved), norm(normed), matrix(target), floats_at(amax), floats_at(bound),
                                 guard_at(guard)},
                         place);
        });
        m.def("norm_backward",
              [](int64_t place, Fields grad, Fields source, Fields residual, Fields normed, Fields total,
                 Fields dropped, Fields target, int64_t amax, int64_t bound, int64_t guard, Fields sums) {
                  start<Place>(NormBackward{matrix(grad), matrix(source), matrix(residual), norm(normed), matrix(total),
                                            dropout(dropped), matrix(target), floats_at(amax), floats_at(bound),
                                            guard_at(guard), floats_at(integer(sums, 0)), integer(sums, 1),
                                            integer(sums, 2)},
                               place);
              });
        m.def("rotate", [](int64_t place, Fields packed, Fields rotated) {
            start<Place>(Rotate{matrix(packed), rotation(rotated)}, place);
        });
    }
};

const Registered<ProducerKernels> producer_kernels;

}  // namespace fp8::binding
