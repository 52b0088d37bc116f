/* utf8proc's categories, corrected by tables. A range of a table may span characters of other
 * categories. The tests compare every character with the tokenizers package. */
#include "text/characters.h"

#include "text/utf8.h"

#include <utf8proc.h>

#define HOLDS(ranges, character) ranges_hold(ranges, COUNT_OF(ranges), character)

static bool has_category(int32_t character, utf8proc_category_t first, utf8proc_category_t last) {
    utf8proc_category_t category = utf8proc_category(character);
    return category >= first && category <= last;
}

bool is_wide_space(int32_t character) {
    return character == 0x85 || has_category(character, UTF8PROC_CATEGORY_ZS, UTF8PROC_CATEGORY_ZP);
}

bool is_word_character(int32_t character) {
    /* The two joiners, and the enclosed letters, which are alphabetic symbols. */
    static const character_range others[] = {{0x200C, 0x200D},
                                             {0x24B6, 0x24E9},
                                             {0x1F130, 0x1F149},
                                             {0x1F150, 0x1F169},
                                             {0x1F170, 0x1F189}};
    utf8proc_category_t category = utf8proc_category(character);
    return (category >= UTF8PROC_CATEGORY_LU && category <= UTF8PROC_CATEGORY_NL) ||
           category == UTF8PROC_CATEGORY_PC || HOLDS(others, character);
}

bool is_punctuation(int32_t character) {
    static const character_range ascii[] = {{'!', '/'}, {':', '@'}, {'[', '`'}, {'{', '~'}};
    static const character_range newer[] = {
        {0x061D, 0x061D},   {0x09FD, 0x0A76},   {0x0C77, 0x0C84},   {0x1B7D, 0x1B7E},
        {0x2E43, 0x2E5D},   {0x10EAD, 0x10F89}, {0x1144B, 0x1145D}, {0x11660, 0x116B9},
        {0x1183B, 0x11FFF}, {0x12FF1, 0x12FF2}, {0x16E97, 0x16FE2}, {0x1E95E, 0x1E95F},
    };
    if (character < 0x80) {
        return HOLDS(ascii, character);
    }
    if (has_category(character, UTF8PROC_CATEGORY_PC, UTF8PROC_CATEGORY_PO)) {
        return !HOLDS(newer, character);
    }
    return character == 0x166D || character == 0x111C9;
}

bool is_invisible(int32_t character) {
    static const character_range newer[] = {{0x0890, 0x08E2}, {0x110CD, 0x1343F}};
    return has_category(character, UTF8PROC_CATEGORY_CC, UTF8PROC_CATEGORY_CO) &&
           !HOLDS(newer, character);
}

bool is_nonspacing_mark(int32_t character) {
    static const character_range newer[] = {
        {0x07FD, 0x07FD},   {0x0898, 0x08E1},   {0x09FE, 0x09FE},   {0x0AFA, 0x0AFF},
        {0x0B55, 0x0B55},   {0x0C04, 0x0C3C},   {0x0D00, 0x0D00},   {0x0D3B, 0x0D3C},
        {0x0D81, 0x0D81},   {0x0EBA, 0x0EBA},   {0x0ECE, 0x0ECE},   {0x180F, 0x1886},
        {0x1ABF, 0x1ACE},   {0x1DF6, 0x1DFB},   {0xA82C, 0xA82C},   {0xA8C5, 0xA8C5},
        {0xA8FF, 0xA8FF},   {0xA9BD, 0xA9BD},   {0x10D24, 0x10F85}, {0x11070, 0x11074},
        {0x110C2, 0x110C2}, {0x111C9, 0x111C9}, {0x111CF, 0x111CF}, {0x1123E, 0x11241},
        {0x1133B, 0x1133B}, {0x11438, 0x1145E}, {0x1182F, 0x13455}, {0x16F4F, 0x16F4F},
        {0x16FE4, 0x16FE4}, {0x1CF00, 0x1CF46}, {0x1E000, 0x1E4EF}, {0x1E944, 0x1E94A},
    };
    if (utf8proc_category(character) == UTF8PROC_CATEGORY_MN) {
        return !HOLDS(newer, character);
    }
    return character == 0x1734;
}

bool is_mark(int32_t character) {
    static const character_range newer[] = {
        {0x07FD, 0x07FD},   {0x0898, 0x08D3},   {0x09FE, 0x09FE},   {0x0AFA, 0x0AFF},
        {0x0B55, 0x0B55},   {0x0C04, 0x0C3C},   {0x0CF3, 0x0D00},   {0x0D3B, 0x0D3C},
        {0x0D81, 0x0D81},   {0x0EBA, 0x0EBA},   {0x0ECE, 0x0ECE},   {0x1715, 0x1715},
        {0x180F, 0x180F},   {0x1ABF, 0x1ACE},   {0x1CF7, 0x1CF7},   {0x1DF6, 0x1DFA},
        {0xA82C, 0xA82C},   {0xA8FF, 0xA8FF},   {0x10D24, 0x10F85}, {0x11070, 0x11074},
        {0x110C2, 0x110C2}, {0x11145, 0x11146}, {0x111C9, 0x111C9}, {0x111CE, 0x111CF},
        {0x11241, 0x11241}, {0x1133B, 0x1133B}, {0x1145E, 0x1145E}, {0x1182C, 0x11A99},
        {0x11D31, 0x13455}, {0x16F4F, 0x16F4F}, {0x16F7F, 0x16F87}, {0x16FE4, 0x16FF1},
        {0x1CF00, 0x1CF46}, {0x1E08F, 0x1E4EF},
    };
    if (has_category(character, UTF8PROC_CATEGORY_MN, UTF8PROC_CATEGORY_ME)) {
        return !HOLDS(newer, character);
    }
    return character == 0x1CF2 || character == 0x1CF3;
}

int32_t simple_lowercase(int32_t character) {
    /* The capitals of Unicode 16 and 17, and the small letter for the first of each range. */
    static const struct {
        character_range capitals;
        int32_t small;
    } newer[] = {
        {{0x1C89, 0x1C89}, 0x1C8A},    {{0xA7CB, 0xA7CB}, 0x0264}, {{0xA7CC, 0xA7CC}, 0xA7CD},
        {{0xA7CE, 0xA7CE}, 0xA7CF},    {{0xA7D2, 0xA7D2}, 0xA7D3}, {{0xA7D4, 0xA7D4}, 0xA7D5},
        {{0xA7DA, 0xA7DA}, 0xA7DB},    {{0xA7DC, 0xA7DC}, 0x019B}, {{0x10D50, 0x10D65}, 0x10D70},
        {{0x16EA0, 0x16EB8}, 0x16EBB},
    };
    for (size_t i = 0; i < COUNT_OF(newer) && newer[i].capitals.first <= character; i++) {
        if (character <= newer[i].capitals.last) {
            return newer[i].small + character - newer[i].capitals.first;
        }
    }
    return utf8proc_tolower(character);
}
