// Kernels that work through a table of tiles, so that a task needs few launches. gpu.py writes the
// tables. blockIdx.y is the row of the table, and no thread waits for another.
//
// CuPy compiles with flags that flush float32 subnormals, so nothing here is a `float`. Narrow
// formats are read and written as integers, and all arithmetic is in double.

typedef long long Int;
typedef unsigned long long Bits;

struct Format {
    Int bytes;
    Int fraction;  // The bits of the significand that are stored. Only int8 has none.
    Int minexp;    // log2 of the smallest normal number.
    Bits largest;  // The bits of the largest finite number.
};

// A matrix in memory. Its strides are in bytes.
struct View {
    Int address, down, across;
    Format format;
};

// The matrix view * weight * 2^shift. A mirrored one has its upper triangle on both sides.
struct Term {
    View view;
    double weight;
    Int shift, mirrored;
};

// The sum of the terms first, ..., stop - 1.
struct Sum {
    Int height, width, first, stop;
};

struct Target {
    Sum sum;
    View out;
    double flush, limit;
};

// A matrix, which is a sum of one term, times `count` vectors.
struct Product {
    Sum matrix;
    Int count;
    View vectors, out;
};

// A matrix, which is a sum of one term, whose rows are numbered from `first` on.
struct Rows {
    Sum matrix;
    Int first;
};

// Integer matrices of one shape, which lie `step` bytes apart.
struct Stack {
    Int address, step, down, across, count;
};

// A matrix, which is a sum of one term, and its int8 slices. Its rows' factors start at `factors`.
struct Cut {
    Sum matrix;
    Stack slices;
    Int factors, offset;
};

// A matrix, which is a sum of one term, and the int32 sums to add to it. The scales of its rows
// start at `scales`, and those of its columns follow.
struct Addition {
    Sum out;
    Stack levels;
    Int scales;
};

#define FEW_VECTORS 16
#define SIGN (1ull << 63)
#define INF (0x7FFull << 52)

__device__ inline Bits bits_of(double x) { return (Bits)__double_as_longlong(x); }
__device__ inline double from_bits(Bits bits) { return __longlong_as_double((Int)bits); }
__device__ inline double power_of_two(Int n) { return from_bits((Bits)(n + 1023) << 52); }

__device__ inline Bits load(const View& view, Int row, Int col) {
    const Int at = view.address + row * view.down + col * view.across;
    switch (view.format.bytes) {
        case 1: return *(const unsigned char*)at;
        case 2: return *(const unsigned short*)at;
        case 4: return *(const unsigned int*)at;
        default: return *(const Bits*)at;
    }
}

__device__ inline void store(const View& view, Int row, Int col, Bits bits) {
    const Int at = view.address + row * view.down + col * view.across;
    switch (view.format.bytes) {
        case 1: *(unsigned char*)at = (unsigned char)bits; break;
        case 2: *(unsigned short*)at = (unsigned short)bits; break;
        case 4: *(unsigned int*)at = (unsigned int)bits; break;
        default: *(Bits*)at = bits;
    }
}

// The value of `bits` in a format.
__device__ inline double decode(Bits bits, const Format& format) {
    if (format.bytes == 8) return from_bits(bits);
    if (!format.fraction) return (signed char)bits;
    const Int top = 8 * format.bytes - 1;
    const Bits sign = bits >> top << 63, magnitude = bits & ((1ull << top) - 1);
    if (magnitude > format.largest) {
        const bool nan = magnitude & ((1ull << format.fraction) - 1);
        return from_bits(sign | INF | (Bits)nan << 51);
    }
    // Moved to a double's fields, a value is off by the difference of the biases.
    const double moved = from_bits(sign | magnitude << (52 - format.fraction));
    return moved * power_of_two(1022 + format.minexp);
}

// The bits of `x` in a format narrower than double, rounded to nearest with ties to even.
__device__ inline Bits encode(double x, const Format& format) {
    const Bits sign = bits_of(x) >> 63 << (8 * format.bytes - 1), magnitude = bits_of(x) & ~SIGN;
    const Bits overflow = format.largest + 1;  // This is inf, or NaN in a format without inf.
    if (magnitude > INF) return sign | overflow | 1ull << (format.fraction - 1);
    Int exponent = (Int)(magnitude >> 52) - 1023;
    if (exponent > 128) return sign | overflow;
    if (exponent < format.minexp) exponent = format.minexp;
    // Adding a power of two whose last bit is that of the format rounds to it. What is left is
    // the significand, whose leading one, or a carry, adds to the exponent's field.
    const double power = power_of_two(exponent + 52 - format.fraction);
    const Bits significand = bits_of(from_bits(magnitude) + power) - bits_of(power);
    const Bits rounded = significand + ((Bits)(exponent - format.minexp) << format.fraction);
    return sign | (rounded < overflow ? rounded : overflow);
}

// The int8 that is nearest to `x`, with ties to even. NaN gives zero.
__device__ inline int nearest_int8(double x) {
    if (x != x) return 0;
    return x < -128 ? -128 : x > 127 ? 127 : (int)rint(x);
}

__device__ inline Bits load(const Term& term, Int row, Int col) {
    return term.mirrored && row > col ? load(term.view, col, row) : load(term.view, row, col);
}

__device__ inline double entry(const Term& term, Int row, Int col) {
    const double x = decode(load(term, row, col), term.view.format) * term.weight;
    return term.shift ? ldexp(x, (int)term.shift) : x;
}

__device__ inline double entry(const Sum& sum, const Term* terms, Int row, Int col) {
    double total = sum.first < sum.stop ? entry(terms[sum.first], row, col) : 0.0;
    for (Int n = sum.first + 1; n < sum.stop; n++) total += entry(terms[n], row, col);
    return total;
}

__device__ inline Int address_in(const Stack& stack, Int matrix, Int row, Int col) {
    return stack.address + matrix * stack.step + row * stack.down + col * stack.across;
}

// Finds this thread's entry. A block of threads covers a patch of the matrix, so that it shares
// cache lines also where it reads a transpose.
__device__ inline bool locate(const Sum& sum, Int& row, Int& col) {
    const unsigned across = ((unsigned)sum.width + blockDim.x - 1) / blockDim.x;
    row = (Int)(blockIdx.x / across) * blockDim.y + threadIdx.y;
    col = (Int)(blockIdx.x % across) * blockDim.x + threadIdx.x;
    return row < sum.height && col < sum.width;
}

// Calls `visit` for this thread's share of the entries. Neighbours read neighbouring entries.
template <typename Visit>
__device__ inline void for_share(const Sum& sum, const Term* terms, Visit visit) {
    for (Int row = blockIdx.x; row < sum.height; row += gridDim.x)
        for (Int col = threadIdx.x; col < sum.width; col += blockDim.x)
            visit(entry(sum, terms, row, col));
}

// Converts, gathers, scatters and adds: each target gets the sum of its terms, in its format.
extern "C" __global__ void write_sums(const Target* targets, const Term* terms) {
    const Target& target = targets[blockIdx.y];
    const Format& format = target.out.format;
    Int row, col;
    if (!locate(target.sum, row, col)) return;
    if (target.sum.stop == target.sum.first + 1 && !target.flush && bits_of(target.limit) == INF) {
        // A plain copy keeps every bit, also those of a NaN.
        const Term& term = terms[target.sum.first];
        if (term.view.format.largest == format.largest && term.weight == 1 && !term.shift) {
            store(target.out, row, col, load(term, row, col));
            return;
        }
    }
    double x = entry(target.sum, terms, row, col);
    if (format.bytes == 8) {
        store(target.out, row, col, bits_of(x));
        return;
    }
    if (!format.fraction) {
        if (fabs(x) > target.limit) x = copysign(target.limit, x);
        store(target.out, row, col, nearest_int8(x));
        return;
    }
    const Format single = {4, 23, -126, 0x7F7FFFFF};
    x = decode(encode(x, single), single);
    const double size = fabs(x);
    if (size < target.flush) x = 0;
    if (size > target.limit && bits_of(size) < INF) x = copysign(target.limit, x);
    store(target.out, row, col, encode(x, format));
}

// Finds three magnitudes of each sum: the largest finite one, the smallest one above zero, and
// the largest of all. They order like their bits, so integers give the same answer in any order.
extern "C" __global__ void find_extents(const Sum* sums, const Term* terms, Bits* found) {
    Bits peak = 0, least = INF, top = 0;
    for_share(sums[blockIdx.y], terms, [&](double x) {
        const Bits size = bits_of(x) & ~SIGN;
        if (size > peak && size < INF) peak = size;
        if (size < least && size) least = size;
        if (size > top) top = size;
    });
    // Few threads improve on what the others found, and only those queue for the atomics.
    Bits* own = found + 3 * (Int)blockIdx.y;
    if (peak > own[0]) atomicMax(own, peak);
    if (least < own[1]) atomicMin(own + 1, least);
    if (top > own[2]) atomicMax(own + 2, top);
}

// Adds up this thread's squares in three ranges, as LAPACK's dnrm2 does, so that none overflows
// or underflows. Small entries are scaled by 2^600, and large ones by 2^-600.
extern "C" __global__ void add_squares(const Sum* sums, const Term* terms, double* found) {
    double low = 0, middle = 0, high = 0;
    for_share(sums[blockIdx.y], terms, [&](double x) {
        const double up = x * power_of_two(600), down = x * power_of_two(-600);
        if (fabs(x) < power_of_two(-480)) low += up * up;
        else if (fabs(x) < power_of_two(480)) middle += x * x;
        else high += down * down;
    });
    const Int threads = (Int)gridDim.x * blockDim.x;
    double* own = found + 3 * threads * blockIdx.y + (Int)blockIdx.x * blockDim.x + threadIdx.x;
    own[0] = low;
    own[threads] = middle;
    own[2 * threads] = high;
}

// Writes each product in float64. A thread takes a row of the matrix, and keeps its sums with all
// vectors in registers, so that it decodes each entry once.
extern "C" __global__ void multiply_vectors(const Product* products, const Term* terms) {
    const Product product = products[blockIdx.y];
    const Term term = terms[product.matrix.first];
    const Int row = (Int)blockIdx.x * blockDim.x + threadIdx.x;
    if (row >= product.matrix.height) return;
    const int count = (int)product.count;
    double sums[FEW_VECTORS] = {};
    for (Int k = 0; k < product.matrix.width; k++) {
        const double x = entry(term, row, k);
        const Int at = product.vectors.address + k * product.vectors.down;
#pragma unroll
        for (int col = 0; col < FEW_VECTORS; col++)
            if (col < count) sums[col] += x * *(const double*)(at + col * product.vectors.across);
    }
    double* out = (double*)(product.out.address + row * product.out.down);
#pragma unroll
    for (int col = 0; col < FEW_VECTORS; col++)
        if (col < count) out[col] = sums[col];
}

// Finds the largest magnitude and the sum of squares of this thread's share of a row.
extern "C" __global__ void measure_rows(
    const Rows* matrices, const Term* terms, double* peaks, double* squares
) {
    const Rows rows = matrices[blockIdx.y];
    const Term term = terms[rows.matrix.first];
    const Int row = (Int)blockIdx.x * blockDim.y + threadIdx.y;
    if (row >= rows.matrix.height) return;
    double peak = 0, total = 0;
    for (Int col = threadIdx.x; col < rows.matrix.width; col += blockDim.x) {
        const double size = fabs(entry(term, row, col));
        if (size > peak) peak = size;
        total += size * size;
    }
    const Int own = (rows.first + row) * blockDim.x + threadIdx.x;
    peaks[own] = peak;
    squares[own] = total;
}

// Scales each entry, rounds it to a whole number, and writes all of its signed digits of base 256.
extern "C" __global__ void cut_slices(const Cut* cuts, const Term* terms, const double* factors) {
    const Cut& cut = cuts[blockIdx.y];
    Int row, col;
    if (!locate(cut.matrix, row, col)) return;
    const double scaled = entry(terms[cut.matrix.first], row, col) * factors[cut.factors + row];
    Int number = (Int)rint(scaled) - cut.offset;
    for (Int slice = cut.slices.count - 1; slice >= 0; slice--) {
        const signed char digit = (signed char)number;
        *(signed char*)address_in(cut.slices, slice, row, col) = digit;
        number = (number - digit) >> 8;
    }
}

// Joins the levels of an entry by Horner's rule, scales their total, and adds it to the matrix.
extern "C" __global__ void add_levels(
    const Addition* additions, const Term* terms, const double* scales
) {
    const Addition& addition = additions[blockIdx.y];
    Int row, col;
    if (!locate(addition.out, row, col)) return;
    double total = 0;
    for (Int level = addition.levels.count - 1; level >= 0; level--) {
        const int sum = *(const int*)address_in(addition.levels, level, row, col);
        total = total * power_of_two(-8) + sum;
    }
    total *= scales[addition.scales + row];
    total *= scales[addition.scales + addition.out.height + col];
    const View& out = terms[addition.out.first].view;
    total += decode(load(out, row, col), out.format);
    store(out, row, col, out.format.bytes == 8 ? bits_of(total) : encode(total, out.format));
}
