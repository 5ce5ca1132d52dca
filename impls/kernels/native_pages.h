/* Getting memory for a fresh gradient. Faulting it in 4 KiB at a time costs more than computing what goes there.
 *
 * Huge pages are by far the fastest while the system has some at hand. Where it must first compact its memory, or
 * get them back from a hypervisor that took them during a pause, they are the slowest. So each thread times them as
 * it goes, and takes small pages, many to a call, once an eighth of them have been slow. The slow ones that it
 * did take are at hand for the next call, so calls in a loop soon get huge pages throughout.
 */

enum { HUGE_PAGE = 2 << 20 };
#define SLOW_SECONDS 1e-3 /* about what the same memory costs in small pages */

static void advise(uintptr_t start, uintptr_t stop, int advice) {
    start = (start + HUGE_PAGE - 1) / HUGE_PAGE * HUGE_PAGE, stop = stop / HUGE_PAGE * HUGE_PAGE;
    if (start < stop) madvise((void *)start, stop - start, advice); /* only a hint, so a refusal changes nothing */
}

void impls_prefer_huge_pages(char *data, int64_t bytes) {
#ifdef MADV_HUGEPAGE
    advise((uintptr_t)data, (uintptr_t)data + bytes, MADV_HUGEPAGE);
#endif
}

typedef struct { /* the memory that one thread is going to write, from its start on */
    uintptr_t reached, stop;
    int64_t patience; /* how many more slow huge pages it will take */
} Pages;

static inline Pages pages_between(const char *start, const char *stop) {
    return (Pages){((uintptr_t)start + HUGE_PAGE - 1) / HUGE_PAGE * HUGE_PAGE, (uintptr_t)stop, 1 + (stop - start) / HUGE_PAGE / 8};
}

/* Fault in the pages before `needed`. Their contents stay as they are. */
static void reach(Pages *pages, const char *needed) {
#ifdef MADV_POPULATE_WRITE
    for (; pages->reached < (uintptr_t)needed && pages->reached + HUGE_PAGE <= pages->stop; pages->reached += HUGE_PAGE) {
        struct timespec before, after;
        clock_gettime(CLOCK_THREAD_CPUTIME_ID, &before);
        advise(pages->reached, pages->reached + HUGE_PAGE, MADV_POPULATE_WRITE);
        clock_gettime(CLOCK_THREAD_CPUTIME_ID, &after);
        double seconds = after.tv_sec - before.tv_sec + (after.tv_nsec - before.tv_nsec) * 1e-9;
        if (seconds > SLOW_SECONDS && --pages->patience == 0) advise(pages->reached + HUGE_PAGE, pages->stop, MADV_NOHUGEPAGE);
    }
#endif
}
