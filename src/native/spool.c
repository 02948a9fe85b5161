#include "spool.h"

#include <fcntl.h>
#include <linux/memfd.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/un.h>

#include "basics.h"
#include "spool_layout.h"

enum { REMEMBERED_IDS = 1 << 15 };

Spool *spool;
static _Atomic uint64_t defined_ids[REMEMBERED_IDS];

/* Anonymous memory, not a file: no full disk can turn a write into SIGBUS, nothing is taken
 * from /dev/shm, which data loaders need, and there is nothing to clean up. */
int spool_create(void)
{
    struct rlimit file_size;
    if (getrlimit(RLIMIT_FSIZE, &file_size) == 0 && file_size.rlim_cur < sizeof(Spool))
        return -1; /* ftruncate would raise SIGXFSZ */
    int descriptor = (int)syscall(SYS_memfd_create, "scaleprof", MFD_CLOEXEC | MFD_ALLOW_SEALING);
    if (descriptor < 0)
        return -1;
    void *memory = MAP_FAILED;
    int flags = spool ? MAP_SHARED | MAP_FIXED : MAP_SHARED;
    if (ftruncate(descriptor, sizeof(Spool)) == 0)
        memory = mmap(spool, sizeof(Spool), PROT_READ | PROT_WRITE, flags, descriptor, 0);
    if (memory == MAP_FAILED) {
        close(descriptor);
        return -1;
    }
    fcntl(descriptor, F_ADD_SEALS, F_SEAL_SHRINK);
    if (spool)
        memset(defined_ids, 0, sizeof defined_ids);
    else
        spool = memory;
    spool->layout_id = spool_layout_id();
    return descriptor;
}

bool spool_announce(const char *address, const void *message, size_t size, int descriptor)
{
    struct sockaddr_un peer = {.sun_family = AF_UNIX};
    size_t address_size = strlen(address);
    if (address_size >= sizeof peer.sun_path)
        return false;
    memcpy(peer.sun_path + 1, address, address_size); /* the leading zero makes it abstract */

    struct iovec body = {(void *)message, size};
    struct msghdr packet = {.msg_iov = &body, .msg_iovlen = 1};
    _Alignas(struct cmsghdr) char control[CMSG_SPACE(sizeof descriptor)] = {0};
    if (descriptor >= 0) {
        packet.msg_control = control;
        packet.msg_controllen = sizeof control;
        struct cmsghdr *rights = CMSG_FIRSTHDR(&packet);
        rights->cmsg_level = SOL_SOCKET;
        rights->cmsg_type = SCM_RIGHTS;
        rights->cmsg_len = CMSG_LEN(sizeof descriptor);
        memcpy(CMSG_DATA(rights), &descriptor, sizeof descriptor);
    }

    int link = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    if (link < 0)
        return false;
    socklen_t peer_size = (socklen_t)(offsetof(struct sockaddr_un, sun_path) + 1 + address_size);
    bool sent = connect(link, (struct sockaddr *)&peer, peer_size) == 0 &&
                sendmsg(link, &packet, MSG_NOSIGNAL) == (ssize_t)size;
    close(link);
    return sent;
}

static bool reserve(uint64_t words, uint64_t *place)
{
    *place = LOAD(spool->head);
    do {
        uint64_t tail = atomic_load_explicit(&spool->tail, memory_order_acquire);
        if (*place + words > tail + RING_WORDS)
            return false;
        /* Writers publish nothing to each other here, and an order would hide races from TSan. */
    } while (!atomic_compare_exchange_weak_explicit(&spool->head, place, *place + words,
                                                    memory_order_relaxed, memory_order_relaxed));
    return true;
}

/* Then its words may belong to another record by now. A writer that is held up just after this
 * check spoils one of them, which the checksum shows. */
static bool is_abandoned(uint64_t place) { return atomic_load(&spool->passed) > place; }

static bool put_word(uint64_t place, uint64_t index, uint64_t word)
{
    if (is_abandoned(place))
        return false;
    STORE(spool->ring[(place + index) % RING_WORDS], word);
    return true;
}

bool spool_write_parts(RecordType type, const struct iovec *parts, int count)
{
    uint64_t place, words = 1;
    for (int i = 0; i < count; i++)
        words += (parts[i].iov_len + 7) / 8;
    if (!reserve(words + 1, &place))
        return false;
    _Atomic uint64_t *first = &spool->ring[place % RING_WORDS];
    uint64_t open = open_tag(place);
    if (is_abandoned(place) || atomic_exchange(first, open) == abandoned_tag(place))
        return false;

    uint64_t tag = record_tag(place, words, type), checksum = tag, index = 1;
    for (int i = 0; i < count; i++) {
        const char *bytes = parts[i].iov_base;
        for (size_t done = 0, size = parts[i].iov_len; done < size; done += 8) {
            uint64_t word = 0;
            memcpy(&word, bytes + done, size - done < 8 ? size - done : 8);
            if (!put_word(place, index++, word))
                return false;
            checksum += word;
        }
    }
    return put_word(place, index, checksum) && atomic_compare_exchange_strong(first, &open, tag);
}

bool spool_write(RecordType type, const void *record, size_t size)
{
    return spool_write_parts(type, &(struct iovec){(void *)record, size}, 1);
}

bool spool_has_defined(uint64_t id)
{
    return atomic_load_explicit(&defined_ids[id % REMEMBERED_IDS], memory_order_acquire) == id;
}

bool spool_define(uint64_t id, RecordType type, const void *record, size_t size)
{
    if (!spool_write(type, record, size))
        return false;
    atomic_store_explicit(&defined_ids[id % REMEMBERED_IDS], id, memory_order_release);
    return true;
}
