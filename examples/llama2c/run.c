// A stand-in for llama2.c's run.c, not a copy of it. It reads the same checkpoint and tokenizer,
// takes -z and -n, always picks the likeliest token, and reports its speed in the same words.
#include <fcntl.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

static void fail(const char *what) { fprintf(stderr, "cannot read %s\n", what); exit(1); }
static float *floats(long count) { return calloc(count, sizeof(float)); }
static const float *take(const float **at, long count) { *at += count; return *at - count; }

static double now(void) {
    struct timespec t;
    clock_gettime(CLOCK_MONOTONIC, &t);
    return t.tv_sec + t.tv_nsec / 1e9;
}

static float dot(const float *a, const float *b, int count) {
    float sum = 0;
    for (int i = 0; i < count; i++) sum += a[i] * b[i];
    return sum;
}

// out += the matrix of `layer` times in. With `fresh`, out starts from zero.
static void apply(float *out, const float *w, long layer, const float *in, long rows, int columns,
                  int fresh) {
#pragma omp parallel for
    for (long r = 0; r < rows; r++)
        out[r] = (fresh ? 0 : out[r]) + dot(w + (layer * rows + r) * columns, in, columns);
}

static void norm(float *out, const float *x, const float *gain, int count) {
    float scale = 1 / sqrtf(dot(x, x, count) / count + 1e-5f);
    for (int i = 0; i < count; i++) out[i] = gain[i] * x[i] * scale;
}

static void rotate(float *x, int count, int head, int position) {
    for (int i = 0; i < count; i += 2) {
        float angle = position * powf(1e4f, -(float)(i % head) / head), a = x[i], b = x[i + 1];
        x[i] = a * cosf(angle) - b * sinf(angle);
        x[i + 1] = a * sinf(angle) + b * cosf(angle);
    }
}

static char **read_pieces(const char *path, int vocab) {
    FILE *file = fopen(path, "rb");
    char **pieces = calloc(vocab, sizeof(char *));
    int longest;
    if (!file || fread(&longest, 4, 1, file) != 1) fail(path);
    for (int token = 0; token < vocab; token++) {
        struct { float score; int length; } entry;
        if (fread(&entry, 8, 1, file) != 1 || entry.length > longest) fail(path);
        pieces[token] = calloc(entry.length + 1, 1);
        if (fread(pieces[token], entry.length, 1, file) != 1) fail(path);
    }
    return pieces;
}

int main(int argc, char **argv) {
    const char *tokenizer = "tokenizer.bin";
    int steps = 256, file = argc > 1 ? open(argv[1], O_RDONLY) : -1;
    for (int i = 2; i + 1 < argc; i += 2) {
        if (!strcmp(argv[i], "-z")) tokenizer = argv[i + 1];
        if (!strcmp(argv[i], "-n")) steps = atoi(argv[i + 1]);
    }
    if (file < 0) fail("the checkpoint");
    long bytes = lseek(file, 0, SEEK_END);
    const int *header = mmap(NULL, bytes, PROT_READ, MAP_PRIVATE, file, 0);
    long dim = header[0], inner = header[1], layers = header[2], heads = header[3];
    long head = dim / heads, kv = header[4] * head, vocab = abs(header[5]), longest = header[6];
    const float *at = (const float *)(header + 7), *table = take(&at, vocab * dim),
        *norm1 = take(&at, layers * dim), *wq = take(&at, layers * dim * dim),
        *wk = take(&at, layers * kv * dim), *wv = take(&at, layers * kv * dim),
        *wo = take(&at, layers * dim * dim), *norm2 = take(&at, layers * dim),
        *w1 = take(&at, layers * inner * dim), *w2 = take(&at, layers * inner * dim),
        *w3 = take(&at, layers * inner * dim), *norm3 = take(&at, dim + longest * head),
        *classifier = header[5] > 0 ? table : take(&at, vocab * dim);
    if ((const char *)at != (const char *)header + bytes) fail("a checkpoint of that size");
    char **pieces = read_pieces(tokenizer, vocab);

    float *x = floats(dim), *y = floats(dim), *q = floats(dim), *logits = floats(vocab);
    float *gate = floats(inner), *up = floats(inner);
    float *keys = floats(layers * longest * kv), *values = floats(layers * longest * kv);
    int token = 1, position = 0;
    double started = 0;
    while (position < steps && position < longest) {
        memcpy(x, table + token * dim, dim * sizeof(float));
        for (long l = 0; l < layers; l++) {
            float *k = keys + l * longest * kv, *v = values + l * longest * kv;
            norm(y, x, norm1 + l * dim, dim);
            apply(q, wq, l, y, dim, dim, 1);
            apply(k + position * kv, wk, l, y, kv, dim, 1);
            apply(v + position * kv, wv, l, y, kv, dim, 1);
            rotate(q, dim, head, position);
            rotate(k + position * kv, kv, head, position);
#pragma omp parallel for
            for (int h = 0; h < heads; h++) {
                long shared = h / (dim / kv) * head;
                float *mixed = memset(y + h * head, 0, head * sizeof(float)), total = 0;
                for (int t = 0; t <= position; t++) {
                    float score = dot(q + h * head, k + t * kv + shared, head) / sqrtf(head);
                    float weight = expf(fminf(fmaxf(score, -60), 60));
                    total += weight;
                    for (int i = 0; i < head; i++) mixed[i] += weight * v[t * kv + shared + i];
                }
                for (int i = 0; i < head; i++) mixed[i] /= total;
            }
            apply(x, wo, l, y, dim, dim, 0);
            norm(y, x, norm2 + l * dim, dim);
            apply(gate, w1, l, y, inner, dim, 1);
            apply(up, w3, l, y, inner, dim, 1);
            for (int i = 0; i < inner; i++) gate[i] *= up[i] / (1 + expf(-gate[i]));
            apply(x, w2, l, gate, dim, inner, 0);
        }
        norm(y, x, norm3, dim);
        apply(logits, classifier, 0, y, vocab, dim, 1);
        token = 0;
        for (int i = 1; i < vocab; i++) token = logits[i] > logits[token] ? i : token;
        position++;
        if (token == 1) break;  // the begin token ends the text
        fputs(pieces[token], stdout);
        if (position == 1) started = now();
    }
    puts("");
    if (position > 1) fprintf(stderr, "achieved tok/s: %f\n", (position - 1) / (now() - started));
    return 0;
}
