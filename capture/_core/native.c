/* The statistics and histograms of values in the host's memory, in one pass and without the GIL.

   `statistics.py` says what they mean, and is the only caller. A record is read in blocks that fit the fastest
   cache. Each block gives its mean and its squared deviations in float64, and Chan's formula merges those. Sums run in
   a fixed number of lanes, so that every machine adds in the same order and gets the same bits. */

#define Py_LIMITED_API 0x030B0000
#include <Python.h>

#include <math.h>
#include <stdint.h>
#include <string.h>

enum { BLOCK = 2048, LANES = 8, LARGEST_EXPONENT = 1000 };

/* The loader chooses the AVX2 form where the CPU has it. */
#if defined(__x86_64__) && defined(__GLIBC__) && (!defined(__clang__) || __clang_major__ >= 14)
#define VECTORIZED __attribute__((target_clones("avx2", "default")))
#else
#define VECTORIZED
#endif

typedef float Floats __attribute__((vector_size(16)));
typedef int32_t Integers __attribute__((vector_size(16)));
typedef double Doubles __attribute__((vector_size(32)));

#ifdef __SSE__
#include <xmmintrin.h>
#define LESSER _mm_min_ps
#define GREATER _mm_max_ps
#else
#define CHOOSE(mask, a, b) (Floats)(((mask) & (Integers)(a)) | (~(mask) & (Integers)(b)))
#define LESSER(a, b) CHOOSE((a) < (b), a, b)
#define GREATER(a, b) CHOOSE((a) > (b), a, b)
#endif

/* A row of `STATS`. */
typedef struct {
    int64_t count;
    double min, max, mean, std, l2;
    int64_t zeros, nans, infs;
} Row;

/* Of one block: the sums of its deviations from `centre`, and of their squares. */
typedef struct {
    double low, high, centre, sum, squares;
    int zeros;
} Sums;

/* Of the finite elements of a record so far. All but the extremes are of the elements over 2 ** `exponent`. */
typedef struct {
    int64_t finite, zeros, nans, infs;
    int exponent;
    double low, high, total;
    double centre, offset; /* the mean is their sum, which keeps the spread accurate when the mean dwarfs it */
    double squares;        /* of the deviations from the mean */
    int64_t *bins;         /* or NULL */
    int lowest, side;      /* the exponent at which the bins begin, and how many each sign has */
} Moments;

static void merge(Moments *m, const Sums *block, int n) {
    double offset = block->sum / n;
    if (!m->finite) m->centre = block->centre + offset;
    double gap = (block->centre - m->centre) + offset - m->offset, share = (double)n / (double)(m->finite + n);
    m->squares += (block->squares - block->sum * offset) + gap * gap * (double)m->finite * share;
    m->offset += gap * share;
    m->finite += n;
    m->zeros += block->zeros;
    if (block->low < m->low) m->low = block->low;
    if (block->high > m->high) m->high = block->high;
}

static void count_in_bin(Moments *m, double x) {
    int64_t bits;
    memcpy(&bits, &x, sizeof bits);
    int octave = (int)(bits >> 52 & 0x7FF) - 1022 - m->lowest;
    octave = octave < 1 ? 1 : octave > m->side ? m->side : octave;
    m->bins[m->side + ((x > 0) - (x < 0)) * octave]++;
}

/* In float64 the square of no float32 overflows or vanishes. So `sum` is finite exactly if all the elements are. */
VECTORIZED static Sums sums_of_floats(const float *x, int n) {
    Sums all = {x[0], x[0], x[0], 0, 0, 0};
    Floats first = {x[0], x[0], x[0], x[0]}, low[2] = {first, first}, high[2] = {first, first};
    Doubles sum[2] = {{0}}, squares[2] = {{0}};
    Integers zeros = {0};
    Py_ssize_t i = 0;
    for (; i + LANES <= n; i += LANES) {
        for (int half = 0; half < 2; half++) {
            Floats value;
            memcpy(&value, x + i + 4 * half, sizeof value);
            Doubles deviation = (Doubles){value[0], value[1], value[2], value[3]} - all.centre;
            low[half] = LESSER(low[half], value);
            high[half] = GREATER(high[half], value);
            zeros -= value == 0;
            sum[half] += deviation;
            squares[half] += deviation * deviation;
        }
    }
    low[0] = LESSER(low[0], low[1]), high[0] = GREATER(high[0], high[1]);
    sum[0] += sum[1], squares[0] += squares[1];
    for (int k = 0; k < 4; k++) {
        all.low = all.low < low[0][k] ? all.low : low[0][k];
        all.high = all.high > high[0][k] ? all.high : high[0][k];
        all.zeros += zeros[k];
        all.sum += sum[0][k];
        all.squares += squares[0][k];
    }
    for (; i < n; i++) {
        double value = x[i], deviation = value - all.centre;
        all.low = all.low < value ? all.low : value;
        all.high = all.high > value ? all.high : value;
        all.zeros += value == 0;
        all.sum += deviation;
        all.squares += deviation * deviation;
    }
    return all;
}

static void add_floats(Moments *m, const float *x, int n) {
    float finite[BLOCK];
    Sums block = sums_of_floats(x, n);
    if (!isfinite(block.sum)) {
        int kept = 0, nans = 0;
        for (int i = 0; i < n; i++) {
            finite[kept] = x[i];
            kept += isfinite(x[i]) != 0;
            nans += isnan(x[i]) != 0;
        }
        m->nans += nans;
        m->infs += n - kept - nans;
        if (!kept) return;
        x = finite, n = kept, block = sums_of_floats(x, n);
    }
    m->exponent = 0;
    m->total += block.centre * n + block.sum;
    merge(m, &block, n);
    if (m->bins)
        for (int i = 0; i < n; i++) count_in_bin(m, x[i]);
}

/* Nothing is wider, so these are scaled by a power of two, which is exact and keeps their squares in range. */
static void add_doubles(Moments *m, const double *given, int size) {
    double x[BLOCK];
    Sums block = {INFINITY, -INFINITY, 0, 0, 0, 0};
    int n = 0;
    for (int i = 0; i < size; i++) {
        double value = given[i];
        if (isfinite(value)) {
            x[n++] = value;
            block.low = block.low < value ? block.low : value;
            block.high = block.high > value ? block.high : value;
            block.zeros += value == 0;
        } else if (isnan(value)) {
            m->nans++;
        } else {
            m->infs++;
        }
    }
    if (!n) return;
    double largest = fmax(-block.low, block.high);
    int exponent = largest ? (int)fmin(ilogb(largest), LARGEST_EXPONENT) : m->exponent;
    if (exponent > m->exponent) {
        int shift = m->exponent - exponent;
        m->total = ldexp(m->total, shift), m->squares = ldexp(m->squares, 2 * shift);
        m->centre = ldexp(m->centre, shift), m->offset = ldexp(m->offset, shift);
        m->exponent = exponent;
    }
    double scale = ldexp(1, -m->exponent), totals[LANES] = {0}, total = 0;
    for (int i = 0; i < n; i++) totals[i % LANES] += x[i] * scale;
    for (int k = 0; k < LANES; k++) total += totals[k];
    block.centre = total / n;
    for (int i = 0; i < n; i++) {
        double deviation = x[i] * scale - block.centre;
        block.sum += deviation;
        block.squares += deviation * deviation;
    }
    m->total += total;
    merge(m, &block, n);
    if (m->bins)
        for (int i = 0; i < n; i++) count_in_bin(m, x[i]);
}

VECTORIZED static void widen_bfloat16(const uint16_t *x, int n, float *out) {
    for (int i = 0; i < n; i++) {
        uint32_t bits = (uint32_t)x[i] << 16;
        memcpy(out + i, &bits, sizeof bits);
    }
}

VECTORIZED static void widen_float16(const uint16_t *x, int n, float *out) {
    for (int i = 0; i < n; i++) {
        int32_t size = x[i] & 0x7FFF;
        float subnormal = (float)size * 0x1p-24f;
        uint32_t small, is_small = -(uint32_t)(size < 0x400);
        memcpy(&small, &subnormal, sizeof small);
        /* The exponent's bias goes from 15 to 127, and an exponent of all ones stays so. */
        uint32_t large = ((uint32_t)size << 13) + ((size >= 0x7C00 ? 255u - 31 : 127u - 15) << 23);
        uint32_t bits = (small & is_small) | (large & ~is_small) | (uint32_t)(x[i] & 0x8000) << 16;
        memcpy(out + i, &bits, sizeof bits);
    }
}

/* The bytes of an element, or 0 if there is no such kind. */
static int width_of(char kind) { return kind == 'd' ? 8 : kind == 'f' ? 4 : kind == 'e' || kind == 'E' ? 2 : 0; }

static Row scan_record(char kind, const char *data, Py_ssize_t count, int64_t *bins, int lowest, int side) {
    Moments m = {.exponent = -LARGEST_EXPONENT, .low = INFINITY, .high = -INFINITY};
    m.bins = bins, m.lowest = lowest, m.side = side;
    float widened[BLOCK];
    for (Py_ssize_t start = 0; start < count; start += BLOCK) {
        int n = count - start < BLOCK ? (int)(count - start) : BLOCK;
        const void *x = data + start * width_of(kind);
        if (kind == 'd') {
            add_doubles(&m, x, n);
        } else if (kind == 'f') {
            add_floats(&m, x, n);
        } else {
            if (kind == 'e') widen_float16(x, n, widened);
            else widen_bfloat16(x, n, widened);
            add_floats(&m, widened, n);
        }
    }
    if (!m.finite) return (Row){count, NAN, NAN, NAN, NAN, 0, 0, m.nans, m.infs};
    double n = (double)m.finite, scale = m.exponent ? ldexp(1, m.exponent) : 1;
    double mean = m.low == m.high ? m.low / scale : m.total / n;
    double variance = m.low == m.high || m.squares < 0 ? 0 : m.squares / n;
    double l2 = sqrt((variance + mean * mean) * n) * scale;
    return (Row){count, m.low, m.high, mean * scale, sqrt(variance) * scale, l2, m.zeros, m.nans, m.infs};
}

/* `native.pyi` describes it. */
static PyObject *fill(PyObject *module, PyObject *args) {
    PyObject *arrays, *result = NULL;
    const char *kinds;
    Py_ssize_t each, held = 0;
    Py_buffer stats, histograms, *views = NULL;
    int lowest, side;
    if (!PyArg_ParseTuple(args, "O!snw*w*ii", &PyList_Type, &arrays, &kinds, &each, &stats, &histograms, &lowest, &side))
        return NULL;
    Py_ssize_t count = PyList_Size(arrays), bins = side > 0 ? 2 * (Py_ssize_t)side + 1 : 0;
    if (each < 1 || (Py_ssize_t)strlen(kinds) != count || stats.len != count * each * (Py_ssize_t)sizeof(Row) ||
        histograms.len != count * each * bins * (Py_ssize_t)sizeof(int64_t)) {
        PyErr_SetString(PyExc_ValueError, "The kinds or the results are not as many as the records.");
        goto done;
    }
    if (!(views = PyMem_Calloc(count + 1, sizeof *views))) {
        PyErr_NoMemory();
        goto done;
    }
    while (held < count) {
        PyObject *array = PyList_GetItem(arrays, held);
        if (!array || PyObject_GetBuffer(array, views + held, PyBUF_SIMPLE) < 0) goto done;
        int width = width_of(kinds[held]);
        Py_buffer *view = views + held++;
        if (!width || view->len % (each * width) || (view->len && (uintptr_t)view->buf % width)) {
            PyErr_SetString(PyExc_ValueError, "An array is not aligned, or is not whole records of its kind.");
            goto done;
        }
    }
    Py_BEGIN_ALLOW_THREADS
    for (Py_ssize_t row = 0; row < count * each; row++) {
        char kind = kinds[row / each];
        Py_ssize_t size = views[row / each].len / each;
        const char *data = (const char *)views[row / each].buf + row % each * size;
        int64_t *own = bins ? (int64_t *)histograms.buf + row * bins : NULL;
        ((Row *)stats.buf)[row] = scan_record(kind, data, size / width_of(kind), own, lowest, side);
    }
    Py_END_ALLOW_THREADS
    result = Py_NewRef(Py_None);
done:
    while (held) PyBuffer_Release(views + --held);
    PyMem_Free(views);
    PyBuffer_Release(&stats);
    PyBuffer_Release(&histograms);
    return result;
}

static PyMethodDef functions[] = {{"fill", fill, METH_VARARGS, NULL}, {NULL, NULL, 0, NULL}};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "capture._core.native", .m_methods = functions};

PyMODINIT_FUNC PyInit_native(void) { return PyModuleDef_Init(&definition); }
