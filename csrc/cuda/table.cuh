// The layers of one launch. The table is passed by value, so a CUDA graph keeps a copy.
#pragma once

#include <climits>

#include "project.h"
#include "types.cuh"

namespace gpm::cuda {

constexpr int kTableLayers = 512;  // within the 32 KB that CUDA 12.1 allows for parameters

struct Table {
  Config config;
  int size;
  int first_panel[kTableLayers + 1];  // the last is the number of all panels
  Layer layers[kTableLayers];
};

GPM_DEVICE int find_layer(const Table& table, int panel) {
  int low = 0;
  for (int high = table.size; high - low > 1;) {
    const int middle = (low + high) / 2;
    (table.first_panel[middle] <= panel ? low : high) = middle;
  }
  return low;
}

// Calls `launch` with as few tables as hold all the layers.
template <class Launch>
void for_each_table(const Config& config, const std::vector<Layer>& layers, Launch launch) {
  Table table{config};
  for (auto layer = layers.begin(); layer != layers.end(); launch(table)) {
    for (table.size = 0; layer != layers.end() && table.size < kTableLayers; ++layer, ++table.size) {
      const int first = table.first_panel[table.size], panels = (layer->count - 1) / config.panel + 1;
      if (panels > INT_MAX / 2 - first) break;
      table.layers[table.size] = *layer;
      table.first_panel[table.size + 1] = first + panels;
    }
  }
}

}  // namespace gpm::cuda
