/* Bare-metal Cortex-M7 program around an exported agent. It prints, in hexadecimal and through
 * semihosting: SysTick's count over all calls, the deepest stack in bytes, and each action. */
#include <stdint.h>
#include <string.h>

#include "model.h"

#define REGISTER(address) (*(volatile uint32_t *)(address))
#define PAINT 0xA5A5A5A5u

static const double seen[][PHYSZOO_OBSERVATION] = {
#include "observations.inc"
};
enum { CALLS = sizeof seen / sizeof *seen };
static double memory[PHYSZOO_MEMORY];
extern uint32_t stack_bottom[], stack_top[];

static void host(int request, const void *argument)
{
    register int r0 __asm__("r0") = request;
    register const void *r1 __asm__("r1") = argument;
    __asm__ volatile("bkpt 0xab" : "+r"(r0) : "r"(r1) : "memory");
}

static void print(uint64_t value)
{
    char line[18] = {[16] = '\n'};
    for (int i = 15; i >= 0; --i, value >>= 4) line[i] = "0123456789abcdef"[value & 15];
    host(4, line);
}

__attribute__((noinline)) static void run(void)
{
    uint64_t bits[CALLS][PHYSZOO_INPUTS];
    double action[PHYSZOO_INPUTS];
    volatile uint32_t *here, *word;
    __asm__ volatile("mov %0, sp" : "=r"(here));
    for (word = stack_bottom; word < here; ++word) *word = PAINT;
    REGISTER(0xE000E014) = 0xFFFFFF;
    REGISTER(0xE000E010) = 5;
    const uint32_t start = REGISTER(0xE000E018);
    for (int call = 0; call < CALLS; ++call) {
        physzoo_act(memory, seen[call], action, memory);
        memcpy(bits[call], action, sizeof action);
    }
    const uint32_t ticks = (start - REGISTER(0xE000E018)) & 0xFFFFFF;
    for (word = stack_bottom; *word == PAINT;) ++word;
    print(ticks);
    print((uint32_t)(here - word) * 4);
    for (int call = 0; call < CALLS; ++call)
        for (int i = 0; i < PHYSZOO_INPUTS; ++i) print(bits[call][i]);
}

void reset(void)
{
    REGISTER(0xE000ED88) |= 0xFu << 20; /* turn the floating-point unit on */
    __asm__ volatile("dsb\n isb");
    run();
    host(0x18, (void *)0x20026); /* exit */
}

__attribute__((section(".vectors"), used)) static const struct {
    void *stack;
    void (*start)(void);
} vectors = {stack_top, reset};
