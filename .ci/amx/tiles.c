/* Emulates the AMX instructions that prim uses, on an x86-64 Linux CPU that lacks them.
 *
 * Each thread has its own tiles. What the hardware would refuse ends the process with a message.
 */
#define _GNU_SOURCE
#include <math.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>
#include <xmmintrin.h>

enum { NO_PREFIX, PREFIX_66, PREFIX_F3, PREFIX_F2 };
enum { FLUSH_SUBNORMALS = 0x9fc0 };

typedef struct {
    uint8_t palette, start_row, reserved[14];
    uint16_t bytes[16];
    uint8_t rows[16];
} Config;
typedef union {
    uint8_t bytes[16][64];
    uint32_t pairs[16][16];
    float sums[16][16];
} Tile;
typedef struct {
    uint8_t *base;
    int64_t index; /* Already scaled. For a tile it is the step between rows. */
    const uint8_t *end;
} Operand;

static __thread Config config;
static __thread Tile tiles[8];
long amx_products;           /* Shows that tiles were used. */
long amx_configured_threads; /* Shows that they were released. */

static void require(int holds, const char *rule) {
    if (holds) return;
    fprintf(stderr, "AMX: %s\n", rule);
    abort();
}

/* The memory operand after a three-byte VEX prefix and an opcode. */
static Operand decode(const uint8_t *code, const int64_t *registers) {
    int mode = code[4] >> 6, base = code[4] & 7, has_sib = base == 4;
    const uint8_t *next = code + 5;
    int64_t address = 0, index = 0;
    if (has_sib) {
        int number = (*next >> 3 & 7) | (code[1] & 0x40 ? 0 : 8);
        if (number != 4) index = registers[number] * (1 << (*next >> 6));
        base = *next++ & 7;
    }
    int has_base = mode != 0 || base != 5;
    if (has_base) address = registers[base | (code[1] & 0x20 ? 0 : 8)];
    if (mode == 1) {
        address += (int8_t)*next++;
    } else if (mode == 2 || !has_base) {
        int32_t displacement;
        memcpy(&displacement, next, 4);
        address += displacement;
        next += 4;
    }
    if (!has_base && !has_sib) address += (int64_t)next;
    return (Operand){(uint8_t *)address, index, next};
}

static void configure(const void *source) {
    int old_palette = config.palette;
    memcpy(&config, source, sizeof config);
    memset(tiles, 0, sizeof tiles);
    require(config.palette <= 1, "the palette is 0 or 1");
    if (!config.palette) memset(&config, 0, sizeof config);
    for (int i = 0; i < 14; i++) require(!config.reserved[i], "reserved bytes are zero");
    for (int i = 0; i < 16; i++) {
        int exists = i < 8;
        require(config.rows[i] <= 16 * exists && config.bytes[i] <= 64 * exists, "a tile is too large");
        require(!config.rows[i] == !config.bytes[i], "a tile has both rows and columns, or neither");
    }
    __atomic_add_fetch(&amx_configured_threads, config.palette - old_palette, __ATOMIC_RELAXED);
}

static Tile *tile(int number) {
    require(number < 8 && config.rows[number], "this thread has not configured the tile");
    require(config.bytes[number] % 4 == 0, "a row holds whole words");
    return &tiles[number];
}

static inline float as_float(uint32_t bits) {
    return (union { uint32_t bits; float value; }){bits}.value;
}

/* As in the hardware, the even and the odd products are summed apart, and subnormals are flushed. */
static __attribute__((noinline)) void multiply(int c, int a, int b) {
    Tile *sums = tile(c), *left = tile(a), *right = tile(b);
    require(a != b && a != c && b != c, "a product takes three different tiles");
    require(config.rows[c] == config.rows[a] && config.bytes[c] == config.bytes[b]
            && config.bytes[a] == 4 * config.rows[b], "the tiles' shapes do not fit");
    for (int row = 0; row < config.rows[c]; row++) {
        float even[16] = {0}, odd[16] = {0};
        for (int depth = 0; depth < config.rows[b]; depth++)
            for (int column = 0; column < 16; column++) {
                uint32_t x = left->pairs[row][depth], y = right->pairs[depth][column];
                even[column] = fmaf(as_float(x << 16), as_float(y << 16), even[column]);
                odd[column] = fmaf(as_float(x & 0xffff0000), as_float(y & 0xffff0000), odd[column]);
            }
        for (int column = 0; column < config.bytes[c] / 4; column++)
            sums->sums[row][column] += even[column] + odd[column];
    }
    __atomic_add_fetch(&amx_products, 1, __ATOMIC_RELAXED);
}

/* Runs one instruction, and gives the next one's address. The registers are in encoding order. */
const uint8_t *amx_step(const uint8_t *code, const int64_t *registers) {
    require(code[0] == 0xc4 && (code[1] & 0x1f) == 2, "an illegal instruction that is not AMX's");
    int opcode = code[3], prefix = code[2] & 3, number = code[4] >> 3 & 7;
    int has_memory = code[4] < 0xc0;
    Operand memory = has_memory ? decode(code, registers) : (Operand){0, 0, code + 5};
    if (opcode == 0x49 && prefix == NO_PREFIX) { /* ldtilecfg, tilerelease */
        configure(has_memory ? memory.base + memory.index : (const void *)&(Config){0});
    } else if (opcode == 0x49 && prefix == PREFIX_66) { /* sttilecfg */
        memcpy(memory.base + memory.index, &config, sizeof config);
    } else if (opcode == 0x49 && prefix == PREFIX_F2) { /* tilezero */
        memset(tile(number), 0, sizeof(Tile));
    } else if (opcode == 0x4b) { /* tilestored, tileloadd */
        Tile *data = tile(number);
        for (int row = 0; row < config.rows[number]; row++) {
            uint8_t *place = memory.base + row * memory.index;
            if (prefix == PREFIX_F3) memcpy(place, data->bytes[row], config.bytes[number]);
            else memcpy(data->bytes[row], place, config.bytes[number]);
        }
    } else { /* tdpbf16ps */
        require(opcode == 0x5c && prefix == PREFIX_F3, "an instruction that is not emulated");
        unsigned mode = _mm_getcsr();
        _mm_setcsr(FLUSH_SUBNORMALS);
        multiply(number, code[4] & 7, ~code[2] >> 3 & 15);
        _mm_setcsr(mode);
    }
    return memory.end;
}

static void on_illegal_instruction(int signal_number, siginfo_t *info, void *context) {
    static const int names[] = {REG_RAX, REG_RCX, REG_RDX, REG_RBX, REG_RSP, REG_RBP,
                                REG_RSI, REG_RDI, REG_R8,  REG_R9,  REG_R10, REG_R11,
                                REG_R12, REG_R13, REG_R14, REG_R15};
    greg_t *saved = ((ucontext_t *)context)->uc_mcontext.gregs;
    int64_t registers[16];
    for (int i = 0; i < 16; i++) registers[i] = saved[names[i]];
    saved[REG_RIP] = (greg_t)amx_step((const uint8_t *)saved[REG_RIP], registers);
}

void amx_catch_signals(void) {
    struct sigaction action = {.sa_sigaction = on_illegal_instruction, .sa_flags = SA_SIGINFO};
    sigaction(SIGILL, &action, NULL);
}
