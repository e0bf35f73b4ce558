/* Arm's MPS2 board with the AN500 image, whose loader fills .data and clears .bss. */
ENTRY(reset)
SECTIONS
{
    .text 0 : { KEEP(*(.vectors)) *(.text*) *(.rodata*) }
    .ARM.exidx : { *(.ARM.exidx*) }
    .data 0x20000000 : { *(.data*) }
    .bss : { *(.bss*) }
    stack_bottom = ALIGN(8);
    stack_top = 0x20040000;
}
